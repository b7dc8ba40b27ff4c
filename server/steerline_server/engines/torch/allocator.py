"""Hints to glibc about the host's memory. Elsewhere they do nothing."""

import ctypes
import mmap
import platform

import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def reuse_freed_memory() -> None:
    """By default each large tensor is mapped and faulted in anew, which costs a fifth of a forward pass."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        _GLIBC.mallopt(_M_ARENA_MAX, 1)  # a thread's own arena unmaps its empty parts whatever the thresholds say


def return_freed_memory() -> None:
    """Back to glibc's defaults. Under a cap, a full heap starves whatever maps its own pages, such as oneDNN."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 128 << 10)
        _GLIBC.malloc_trim(0)


def release_pages(tensor: torch.Tensor) -> None:
    """Gives up the memory of a tensor that will not be read again.

    Loaded weights are views of one mapping of the checkpoint, which stays resident while any of them lives.
    """
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if _GLIBC and size > 0 and tensor.is_contiguous():
        _GLIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
