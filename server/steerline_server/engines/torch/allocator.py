"""Keeps glibc's heap fast and small under PyTorch's large tensors. With another C library the hints do nothing."""

import ctypes
import platform
from collections.abc import Callable

import torch

_LIBC_NAME, _ = platform.libc_ver()
_GLIBC = ctypes.CDLL(None) if _LIBC_NAME == "glibc" else None
# The settings of mallopt(3).
_M_TRIM_THRESHOLD = -1  # free bytes at the heap's top, beyond which they go back to the system
_M_MMAP_THRESHOLD = -3  # bytes from which an allocation gets pages of its own
_M_ARENA_MAX = -8  # how many heaps the threads may have between them
_DEFAULT_THRESHOLD = 128 << 10


def reuse_freed_memory() -> None:
    """Keeps freed tensors' memory for the next ones.

    By default each large tensor is mapped and faulted in anew, which costs a fifth of a forward pass.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        _GLIBC.mallopt(_M_ARENA_MAX, 1)  # a thread's own arena unmaps its empty parts whatever the thresholds say


def return_freed_memory() -> None:
    """Gives freed memory back to the system, and restores glibc's default thresholds.

    Under a cap on memory, a full heap starves whatever maps its own pages, such as oneDNN.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _DEFAULT_THRESHOLD)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _DEFAULT_THRESHOLD)
        _GLIBC.malloc_trim(0)


def in_parts(function: Callable[..., torch.Tensor], size: int, *inputs: torch.Tensor) -> torch.Tensor:
    """Returns `function(*inputs)`, computed for `size` rows at a time, so that its temporaries stay small.

    The results go straight into one tensor. Kept apart, each would lie between freed temporaries and keep the next
    from fitting there, and the heap would grow by their size with every part.
    """
    first = function(*(tensor[:size] for tensor in inputs))
    out = first.new_empty(len(inputs[0]), *first.shape[1:])
    out[:size] = first
    for start in range(size, len(out), size):
        rows = slice(start, start + size)
        out[rows] = function(*(tensor[rows] for tensor in inputs))
    return out
