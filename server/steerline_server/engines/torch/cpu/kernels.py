"""Compiles this folder's C for the CPU at hand, which takes under a second, and calls it."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

# Never -ffast-math: a NaN has to reach the output, where it is reported.
_FLAGS = ["-O2", "-march=native", "-fopenmp", "-fno-trapping-math", "-ffp-contract=fast", "-shared", "-fPIC"]
_WIDE = ["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
_DTYPES = {torch.float32: [], torch.bfloat16: ["-DBFLOAT16"]}


class Kernels:
    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._library, self.dtype = library, dtype
        self.panel_width: int = library.panel_width()

    def call(self, name: str, *arguments: torch.Tensor | int | float) -> None:
        """Tensors must be contiguous, and have the dtypes and shapes that the C function says."""
        getattr(self._library, name)(*map(_in_c, arguments))

    def checked(self, x: torch.Tensor, width: int) -> torch.Tensor:
        """C would read any other tensor as nonsense."""
        if x.dtype != self.dtype or x.shape[-1] != width:
            raise TypeError(f"expected {self.dtype} rows of {width}, not {x.dtype} {tuple(x.shape)}")
        return x.contiguous()


def _in_c(argument: torch.Tensor | int | float) -> object:
    if isinstance(argument, torch.Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_double(argument) if isinstance(argument, float) else ctypes.c_int64(argument)


def find_kernels(dtype: torch.dtype, device: torch.device) -> Kernels | None:
    """None where PyTorch's own have to serve."""
    return _compile(os.environ.get("CC", "cc"), dtype) if device.type == "cpu" and dtype in _DTYPES else None


@functools.cache
def _compile(compiler: str, dtype: torch.dtype) -> Kernels | None:
    with tempfile.TemporaryDirectory() as folder:
        library, sources = f"{folder}/kernels.so", map(str, Path(__file__).parent.glob("*.c"))
        command = [*shlex.split(compiler), *_FLAGS, *_WIDE, *_DTYPES[dtype], *sources, "-lm", "-o", library]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
            return Kernels(ctypes.CDLL(library), dtype)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = (getattr(error, "stderr", "") or str(error)).splitlines()[0]
            print(f"Running more slowly, without compiled kernels, which need GCC or CC set: {cause}", file=sys.stderr)
            return None
