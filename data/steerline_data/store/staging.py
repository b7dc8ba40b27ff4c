"""A hidden folder through which other machines' files come into a folder of results.

A machine that has lost touch with its job may still reach the disk, and finish a shard long after the job has ended.
So it writes the shard in the job's staging folder, and moves it from there. Once that is gone, it can move nothing.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from steerline_data.files import PARTIAL, writing

_PREFIX = ".staging-"


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """Gives a new staging folder, to which those may write who may write to `folder`."""
    staging = _new_name(folder)
    with writing(folder):
        staging.mkdir()
    try:
        _copy_rights(folder, staging)
        yield staging
    finally:
        _remove(staging)


@contextmanager
def probe_for(folder: Path) -> Iterator[Path]:
    """Gives an empty folder with the rights that a staging folder in `folder` will have. It is for a moment's use.

    No other has its name, so a machine that finds it shares the disk with this one. If `folder` is yet to be made, the
    probe lies in the nearest folder above it, and gets its rights from there as `folder` will.
    """
    nearest = next(path for path in (folder, *folder.parents) if path.is_dir())
    probe = nearest / f".steerline-probe-{uuid.uuid4().hex}"  # not `PARTIAL`, which a job that tidies would remove
    with writing(folder):
        probe.mkdir()
    try:
        if nearest == folder:
            _copy_rights(folder, probe)
        yield probe
    finally:
        shutil.rmtree(probe, ignore_errors=True)


def _copy_rights(source: Path, target: Path) -> None:
    """Serves a writer who is another user, as far as this user's rights and the disk allow."""
    status = source.stat()
    if hasattr(os, "chown"):  # which Windows lacks
        with suppress(OSError):
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)  # which only root may do
    with suppress(OSError):
        shutil.copystat(source, target)  # the mode and, on Linux, the access control list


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
