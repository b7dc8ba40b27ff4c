"""Arrays and tensors as float32 rows, and how much memory a file may ask for."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError

_MIB = 1 << 20
_ALWAYS_ALLOWED_BYTES = 512 * _MIB
_ALLOWED_TIMES_FILE_SIZE = 4
_KINDS_NOT_REAL = "cOSUmM"  # NumPy's codes for complex numbers, objects, bytes, strings, durations and dates


def as_float32(given: object) -> NDArray[np.float32]:
    """Converts an array, a torch tensor of any float type and on any device, or a list of either or of numbers."""
    # A tensor is known by its `detach`, so that torch need not be installed.
    if isinstance(given, list | tuple) and given and hasattr(given[0], "detach"):
        return np.stack([as_float32(row) for row in given])
    if hasattr(given, "detach"):
        tensor = given.detach().cpu().to_dense()
        if tensor.is_floating_point():
            tensor = tensor.float()  # NumPy has no bfloat16
        given = tensor.numpy()
    array = np.asarray(given)
    if array.dtype.kind in _KINDS_NOT_REAL:
        raise ValueError(f"it holds {array.dtype}, not real numbers")
    with np.errstate(over="ignore"):  # infinity is refused later, with its layer
        return array.astype(np.float32, copy=False)


class MemoryBudget:
    """Refuses a file that would unpack to far more than its own size, before that memory is taken."""

    def __init__(self, path: Path) -> None:
        self._limit = max(_ALWAYS_ALLOWED_BYTES, _ALLOWED_TIMES_FILE_SIZE * path.stat().st_size)
        self._spent = 0

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._limit:
            raise SteerlineError(
                f"it would take over {self._limit // _MIB} MiB of memory, far more than its own size; "
                "check its shapes and layers, or split it"
            )


def check_archive(path: Path) -> None:
    """Refuses a zip archive, as .npz and torch's files are, whose members would be too large once unpacked."""
    with zipfile.ZipFile(path) as archive:
        MemoryBudget(path).spend(sum(member.file_size for member in archive.infolist()))
