"""What `torch.save` writes, read with `weights_only` so that no code in it runs."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from steerline_data.errors import SteerlineError
from steerline_data.extras import require_extra
from steerline_data.readers.vectors.arrays import check_archive

_Global = Callable[..., object] | tuple[Callable[..., object], str]  # alone, or with the name that a pickle gives it
_NUMBER_TYPES = "efd" + np.typecodes["AllInteger"]  # NumPy's codes for float16, float32, float64 and the integers


def read_torch(path: Path) -> object:
    require_extra("server")
    import torch

    try:
        if zipfile.is_zipfile(path):  # files from before torch 1.6 are not
            check_archive(path)
        with path.open("rb") as file, torch.serialization.safe_globals(_numpy_globals()):
            return torch.load(file, map_location="cpu", weights_only=True)
    except SteerlineError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise SteerlineError(
            f"torch cannot read it with weights_only ({type(error).__name__}), and anything more would run code "
            "from the file; save only tensors, NumPy arrays of numbers, and dicts or lists of them"
        ) from None


def _numpy_globals() -> list[_Global]:
    """Returns the classes and functions that the pickle of an array or a scalar of numbers names."""
    allowed: list[_Global] = [np.ndarray, np.dtype]
    allowed.extend(type(np.dtype(code)) for code in _NUMBER_TYPES)
    for sample in (np.empty(0), np.float32(0)):
        rebuild = sample.__reduce__()[0]  # the function that a pickle of it calls
        assert callable(rebuild)
        allowed.append((rebuild, f"numpy.core.multiarray.{rebuild.__name__}"))  # as NumPy 1 saved it
        allowed.append((rebuild, f"numpy._core.multiarray.{rebuild.__name__}"))  # as NumPy 2 does
    return allowed
