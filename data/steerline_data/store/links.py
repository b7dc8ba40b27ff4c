"""Keeping a reader inside the folder that it was given."""

import os
from pathlib import Path

from steerline_data.errors import SteerlineError


def check_inside(folder: Path, path: Path) -> None:
    """Refuses a path that a link leads out of the folder, and a pipe or a device. The path need not exist."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise SteerlineError(f"{path} is behind a link that leads out of {folder}; put a copy of the file there")
    if path.is_fifo() or path.is_char_device() or path.is_block_device():
        raise SteerlineError(f"{path} is a pipe or a device; put the file itself there")
