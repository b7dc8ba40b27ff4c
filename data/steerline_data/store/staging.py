"""A hidden folder through which other machines' files come into a folder of results.

A machine that has lost touch with its job may still reach the disk, and finish a shard long after the job has ended.
So it writes the shard in the job's staging folder, and moves it from there. Once that is gone, it can move nothing.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from steerline_data.files import PARTIAL, writing

_PREFIX = ".staging-"


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """Gives a new staging folder. No other has its name, so a machine that finds it shares `folder` with this one."""
    staging = _new_name(folder)
    with writing(folder):
        staging.mkdir()
    try:
        with suppress(OSError):  # some disks keep no modes
            shutil.copymode(folder, staging)  # for a writer who is another user
        yield staging
    finally:
        _remove(staging)


def remove_stagings(folder: Path) -> None:
    """Removes those that killed jobs left, whose workers may still be running."""
    for staging in list(folder.glob(f"{_PREFIX}*{PARTIAL}")):
        _remove(staging)


def _remove(staging: Path) -> None:
    """Takes the folder from its writers in one step, and then deletes it."""
    withdrawn = _new_name(staging.parent)
    with writing(staging.parent), suppress(FileNotFoundError):
        staging.rename(withdrawn)
    shutil.rmtree(withdrawn, ignore_errors=True)


def _new_name(folder: Path) -> Path:
    return folder / f"{_PREFIX}{uuid.uuid4().hex}{PARTIAL}"
