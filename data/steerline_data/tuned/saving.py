"""Writing a tuned folder, so that it reads back whole or is known to be unfinished."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from steerline_data.errors import SteerlineError, check_format
from steerline_data.files import PARTIAL, atomic_write, writing
from steerline_data.tuned.description import (
    DESCRIPTION,
    FORMAT,
    HELD_OUT,
    PICTURE,
    REPLIES,
    REPLIES_TO_READ,
    SEARCH,
    TRIALS,
    UNFINISHED,
    VECTORS,
    Description,
    file_hash,
    write_description,
)
from steerline_data.tuned.text import replies_page
from steerline_data.validation import given_fields

if TYPE_CHECKING:
    from steerline_data.tuned.record import Tuned

_FILES = (VECTORS, TRIALS, HELD_OUT, REPLIES, PICTURE, REPLIES_TO_READ, DESCRIPTION)  # in the order of their saving
_UNFINISHED_TEXT = "This folder is unfinished. Run the same command again to finish it.\n"


def check_tuned_folder(folder: Path) -> None:
    """Refuses a folder that a `Tuned` may not be saved to. It writes nothing, so it can come before any work."""
    with writing(folder):
        if folder.exists() and not folder.is_dir():
            raise SteerlineError(f"{folder} is a file; choose a new or empty folder")
        own = {SEARCH} if (folder / SEARCH).is_dir() else set()
        # Without one of these two, a file that is named as ours are, such as vectors.safetensors, is the user's.
        if (folder / DESCRIPTION).exists() or (folder / UNFINISHED).exists():
            own.update(_FILES, [UNFINISHED])
        if others := sorted(path.name for path in folder.glob("[!.]*") if path.name not in own):
            raise SteerlineError(
                f"{folder} holds something else ({others[0]}); move that away, or choose a new or empty folder"
            )
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # a damaged description may be replaced
            check_format(json.loads((folder / DESCRIPTION).read_bytes())["format_version"], FORMAT, folder)


def save_tuned(tuned: "Tuned", folder: Path) -> None:
    """Writes every file aside first, so that a failure such as a full disk leaves an earlier `Tuned` as it was."""
    check_tuned_folder(folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=PARTIAL, dir=folder) as aside:
            _write_files(tuned, Path(aside))
            _move_in(Path(aside), folder)


def _write_files(tuned: "Tuned", folder: Path) -> None:
    for name, table in ((TRIALS, tuned.trials), (HELD_OUT, tuned.held_out), (REPLIES, tuned.replies)):
        with atomic_write(folder / name) as partial, partial.open("wb") as file:
            table.write_parquet(file)
    if tuned.vectors is not None:
        tuned.vectors.save(folder / VECTORS)
    description = Description(
        outcome=tuned.outcome,
        reason=tuned.reason,
        model=tuned.model,
        judge=tuned.judge,
        judge_auroc=tuned.judge_auroc,
        steers=[given_fields(steer) for steer in tuned.steers],
        trait=given_fields(tuned.trait),
        hashes={path.name: file_hash(path) for path in sorted(folder.iterdir())},
    )
    write_description(folder, description)
    # These two are for people, and are not read back.
    tuned.plot(folder / PICTURE)
    with atomic_write(folder / REPLIES_TO_READ) as partial:
        partial.write_text(replies_page(tuned), encoding="utf-8")


def _move_in(aside: Path, folder: Path) -> None:
    """Replaces the folder's files. It has no description meanwhile, so nobody reads a mixture of old and new."""
    (folder / UNFINISHED).write_text(_UNFINISHED_TEXT, encoding="utf-8")
    (folder / DESCRIPTION).unlink(missing_ok=True)
    for name in _FILES:
        if (aside / name).exists():
            (aside / name).replace(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
    (folder / UNFINISHED).unlink()
