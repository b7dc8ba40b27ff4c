"""Writing a file so that it appears whole or not at all."""

import asyncio
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from steerline_data.errors import CannotWrite

PARTIAL = ".partial"  # the ending of a file that is still being written
Result = TypeVar("Result")


@contextmanager
def atomic_write(path: Path, staging: Path | None = None) -> Iterator[Path]:
    """Gives a hidden path to write to, which becomes `path` if the block ends well.

    It lies beside `path`, or in the folder `staging`. Then no folder is made, and the write fails if that one is gone.
    """
    partial = (staging or path.parent) / f".{path.name}.{uuid.uuid4().hex}{PARTIAL}"
    with writing(path):
        if staging is None:
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError, such as a full disk, into a `CannotWrite` that names the path."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise CannotWrite(
            f"cannot write {path}: {cause}. Finished files are kept; put it right and run the same command again"
        ) from None


def check_can_be_made(path: Path) -> None:
    """Refuses a new path that lies under a file, or in a folder that cannot be written to. It writes nothing."""
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if not nearest.is_dir():
        raise CannotWrite(f"cannot write {path}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise CannotWrite(f"cannot write {path}: there is no permission to write to {nearest}")


async def in_thread(function: Callable[..., Result], *args: object) -> Result:
    """Runs file work off the event loop. If cancelled, waits for it, so that nothing closes a file under its writer."""
    task = asyncio.ensure_future(asyncio.to_thread(function, *args))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
