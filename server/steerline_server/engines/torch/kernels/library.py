"""Compiles this folder's C for the CPU at hand, keeps the result by source, flags and CPU, and loads it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

_SOURCES = Path(__file__).parent
# Never -ffast-math: a NaN has to reach the output, where it is reported.
_FLAGS = ["-O2", "-march=native", "-fopenmp", "-fno-trapping-math", "-ffp-contract=fast", "-shared", "-fPIC"]
_WIDE_VECTOR_FLAGS = ["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
# By the dtype of the arithmetic, and that of the packed weights.
_DTYPE_FLAGS = {
    (torch.float32, torch.float32): [],
    (torch.float32, torch.bfloat16): ["-DBFLOAT16_WEIGHTS"],
    (torch.float32, torch.float16): ["-DFLOAT16_WEIGHTS"],
    (torch.bfloat16, torch.bfloat16): ["-DBFLOAT16"],
}


class Kernels:
    """The C functions, compiled for one dtype, and for weights of one dtype. The C files describe their arguments.

    A pointer is the `data_ptr` of a tensor with the dtype and the layout that the function says, or None. For a
    struct, it is `ctypes.byref` of one.
    """

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype, weights_dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.weights_dtype = weights_dtype
        self.panel_width: int = library.panel_width()
        self.gemm = _function(library, "gemm", pointers=4, integers=5)
        self.transpose_panels = _function(library, "transpose_panels", pointers=2, integers=2)
        self.norm = _function(library, "norm", pointers=3, integers=2, doubles=1)
        self.attend = _function(library, "attend", pointers=2, integers=0)
        self.run_block = _function(library, "run_block", pointers=6, integers=2)
        self.log_softmax = _function(library, "log_softmax", pointers=2, integers=2)
        self.divergences = _function(library, "divergences", pointers=4, integers=2)
        self.truncated_weights = _function(library, "truncated_weights", pointers=3, integers=3)

    def checked(self, x: torch.Tensor, width: int) -> torch.Tensor:
        """Returns `x` as contiguous rows. Refuses another dtype or width, which the C would read as nonsense."""
        if x.dtype != self.dtype or x.shape[-1] != width:
            raise TypeError(f"expected {self.dtype} rows of {width}, not {x.dtype} {tuple(x.shape)}")
        return x.contiguous()


def _function(library: ctypes.CDLL, name: str, pointers: int, integers: int, doubles: int = 0) -> Callable[..., None]:
    """Declares a C function that takes its pointers, then its int64s, then its doubles, and returns nothing."""
    function = library[name]
    function.argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_double] * doubles
    function.restype = None
    return function


def find_kernels(dtype: torch.dtype, device: torch.device, weights_dtype: torch.dtype | None = None) -> Kernels | None:
    """Returns the kernels for a model of this dtype on this device, or None where PyTorch's own have to serve.

    With another `weights_dtype`, their product widens its weights from that.
    """
    weights_dtype = weights_dtype or dtype
    if device.type != "cpu" or (dtype, weights_dtype) not in _DTYPE_FLAGS:
        return None
    if weights_dtype != dtype and not has_wide_vectors():
        return None
    return _compile(os.environ.get("CC", "cc"), dtype, weights_dtype)


def has_wide_vectors() -> bool:
    """Says whether the CPU is x86 with AVX2 or more, for which `gemm.c` is written."""
    return bool(torch.cpu.get_capabilities().get("avx2"))


@functools.cache
def _compile(compiler: str, dtype: torch.dtype, weights_dtype: torch.dtype) -> Kernels | None:
    command = [*shlex.split(compiler), *_FLAGS, *_WIDE_VECTOR_FLAGS, *_DTYPE_FLAGS[dtype, weights_dtype]]
    cache = _cache_folder()
    # Built beside the cache's files and then renamed, a library is never seen half written.
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        library = (cache or Path(scratch)) / _library_name(command)
        try:
            if not library.exists():
                built = Path(scratch, "new")
                _build(command, built)
                built.replace(library)
            return Kernels(ctypes.CDLL(str(library)), dtype, weights_dtype)
        # An AttributeError comes of a C++ compiler, which mangles the functions' names.
        except (OSError, AttributeError, subprocess.CalledProcessError) as error:
            message = getattr(error, "stderr", "") or str(error)
            cause = message.splitlines()[0]
            print(f"Running more slowly, without compiled kernels, which need GCC or CC set: {cause}", file=sys.stderr)
            return None


def _library_name(command: list[str]) -> str:
    """Names the library by a hash of all that it depends on."""
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
    cpu = sorted(torch.cpu.get_capabilities().items())
    key = repr((command, sources, cpu, platform.platform(), torch.__version__))
    return f"{hashlib.sha256(key.encode()).hexdigest()}.so"


def _build(command: list[str], output: Path) -> None:
    sources = [str(path) for path in sorted(_SOURCES.glob("*.c"))]
    subprocess.run([*command, *sources, "-lm", "-o", str(output)], check=True, capture_output=True, text=True)
    with output.open("rb") as file:
        os.fsync(file.fileno())  # or a crash of the machine could leave an empty library in the cache


def _cache_folder() -> Path | None:
    """Returns the folder for compiled libraries, or None if others can write there, since what it holds is run."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "steerline", "kernels")
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        is_private = _is_private(folder) and _is_private(folder.parent)
    except (OSError, RuntimeError, AttributeError):  # there is no home, or the system has no owners of files
        return None
    return folder if is_private and os.access(folder, os.W_OK) else None


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == os.getuid() and not others_can_write
