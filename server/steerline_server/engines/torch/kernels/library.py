"""Compiles this folder's C for the CPU at hand, keeps it by source, flags and CPU, and calls it."""

import ctypes
import functools
import hashlib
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
_POINTER, _INT, _DOUBLE = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double


class Kernels:
    """A pointer is the `data_ptr` of a tensor with the dtype and the layout that the C function says, or None."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.panel_width: int = library.panel_width()
        self.gemm, self.norm, self.attend = library.gemm, library.norm, library.attend
        self.log_softmax, self.divergences = library.log_softmax, library.divergences
        self.gemm.argtypes = [_POINTER] * 4 + [_INT] * 5
        self.norm.argtypes = [_POINTER] * 3 + [_INT] * 2 + [_DOUBLE]
        self.attend.argtypes = [_POINTER] * 11 + [_INT] * 9 + [_DOUBLE] * 2
        self.log_softmax.argtypes = [_POINTER] * 2 + [_INT] * 2
        self.divergences.argtypes = [_POINTER] * 4 + [_INT] * 2
        for function in (self.gemm, self.norm, self.attend, self.log_softmax, self.divergences):
            function.restype = None

    def checked(self, x: torch.Tensor, width: int) -> torch.Tensor:
        """C would read any other tensor as nonsense."""
        if x.dtype != self.dtype or x.shape[-1] != width:
            raise TypeError(f"expected {self.dtype} rows of {width}, not {x.dtype} {tuple(x.shape)}")
        return x.contiguous()


def find_kernels(dtype: torch.dtype, device: torch.device) -> Kernels | None:
    """None where PyTorch's own have to serve."""
    return _compile(os.environ.get("CC", "cc"), dtype) if device.type == "cpu" and dtype in _DTYPES else None


@functools.cache
def _compile(compiler: str, dtype: torch.dtype) -> Kernels | None:
    here = Path(__file__).parent
    command = [*shlex.split(compiler), *_FLAGS, *_WIDE, *_DTYPES[dtype]]
    sources = [path.read_bytes() for path in sorted(here.glob("*.[ch]"))]
    key = repr((command, sources, sorted(torch.cpu.get_capabilities().items()), platform.platform(), torch.__version__))
    with tempfile.TemporaryDirectory(dir=(cache := _cache_folder())) as scratch:
        library, built = (
            (cache or Path(scratch)) / f"{hashlib.sha256(key.encode()).hexdigest()}.so",
            Path(scratch, "new"),
        )
        try:
            if not library.exists():
                files = [*sorted(here.glob("*.c")), "-lm", "-o", built]
                subprocess.run([*command, *map(str, files)], check=True, capture_output=True, text=True)
                with built.open("rb") as file:
                    os.fsync(file.fileno())
                built.replace(library)
            return Kernels(ctypes.CDLL(str(library)), dtype)
        except (OSError, AttributeError, subprocess.CalledProcessError) as error:  # a C++ compiler mangles names
            cause = (getattr(error, "stderr", "") or str(error)).splitlines()[0]
            print(f"Running more slowly, without compiled kernels, which need GCC or CC set: {cause}", file=sys.stderr)
            return None


def _cache_folder() -> Path | None:
    """None unless the user alone can write to it, since what it holds is run."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "steerline", "kernels")
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        private = all(
            one.st_uid == os.getuid() and not one.st_mode & 0o022 for one in (folder.lstat(), folder.parent.lstat())
        )
    except (OSError, RuntimeError, AttributeError):  # no home, or no owners of files
        return None
    return folder if private and os.access(folder, os.W_OK) else None
