"""NumPy's .npy and .npz, without pickles."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.readers.vectors.arrays import check_archive

_UNNAMED = "arr_0"  # np.savez's name for an array that has none
_FILE_FAULTS = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_HEADER_FAULTS = (SyntaxError, TokenError, TypeError, OverflowError, MemoryError)  # NumPy parses a header as Python


def read_npy(path: Path) -> NDArray[np.generic]:
    with _reading(".npy"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def read_npz(path: Path) -> dict[str, NDArray[np.generic]] | NDArray[np.generic]:
    """Returns the arrays by name or, if the only one has no name, that array."""
    with _reading(".npz"):
        check_archive(path)
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    return arrays[_UNNAMED] if list(arrays) == [_UNNAMED] else arrays


@contextmanager
def _reading(ending: str) -> Iterator[None]:
    try:
        yield
    except _FILE_FAULTS + _HEADER_FAULTS as error:
        raise SteerlineError(f"not a {ending} file of numbers ({error})") from None
