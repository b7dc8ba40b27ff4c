"""Writing a folder so that it appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from steerline_data.errors import CannotWrite, SteerlineError
from steerline_data.files import PARTIAL, check_can_be_made
from steerline_data.store.folder import locked


def check_new_folder(folder: Path) -> None:
    """Refuses a path that `new_folder` could not fill. It writes nothing, so it can come before any work."""
    if folder.exists():
        _check_can_be_replaced(folder)
    check_can_be_made(folder.resolve())


def _check_can_be_replaced(folder: Path) -> None:
    if not folder.is_dir():
        raise SteerlineError(f"{folder} is a file; choose a new or empty folder")
    if held := sorted(path.name for path in folder.iterdir()):
        raise SteerlineError(f"{folder} holds something ({held[0]}); choose a new or empty folder")
    if folder.resolve().is_mount() or folder.samefile(Path.cwd()):
        raise SteerlineError(f"{folder} cannot be replaced by the finished folder; name a new one inside it")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, which becomes `folder` if the block ends well.

    The hidden one always has the same name, so that what a killed process left there is cleared by the next.
    """
    target = folder.resolve()
    aside = target.with_name(f".{target.name}{PARTIAL}")
    unfinished = aside / "unfinished"
    try:
        aside.mkdir(parents=True, exist_ok=True)
        with locked(aside):
            try:
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir()
                yield unfinished
                _sync_files(unfinished)
                unfinished.rename(target)  # which fails if `folder` has been given something meanwhile
            finally:
                shutil.rmtree(aside, ignore_errors=True)
    except OSError as error:
        raise CannotWrite(f"cannot write {folder}, and nothing of it is kept: {error}") from None


def _sync_files(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
