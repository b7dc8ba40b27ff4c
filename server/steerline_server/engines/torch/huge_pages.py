"""Host memory on huge pages, for what each step reads from end to end: packed weights, and the KV pool.

At the end of every ordinary page of 4 KB, the CPU stops reading ahead and looks the next page up. That costs a product
of few rows a third of its speed. Linux gives pages of 2 MB to a mapping that asks for them.
"""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch

_MAPPING_BYTES = 64 << 20  # small tensors share a mapping of this size. Its pages are taken only as they are written.
_CACHE_LINE = 64  # bytes


def new_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns a tensor with a mapping of its own, which goes back to the system with the tensor's last view."""
    count = math.prod(shape)
    try:
        mapping = mmap.mmap(-1, max(count, 1) * dtype.itemsize, access=mmap.ACCESS_COPY)  # private, as such pages are
    except (OSError, OverflowError) as error:
        raise MemoryError(str(error)) from None
    with suppress(AttributeError, OSError):  # the system has no huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=dtype)[:count].view(shape)


class Arena:
    """Lays tensors one after another, since most matrices are too small to fill huge pages by themselves."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)  # of the latest mapping

    @torch.inference_mode(False)  # or the mapping could be written to only in that mode
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = new_tensor([max(size, _MAPPING_BYTES)], torch.uint8)
        tensor = self._rest[:size].view(dtype).view(shape)
        whole_lines = math.ceil(size / _CACHE_LINE) * _CACHE_LINE
        self._rest = self._rest[whole_lines:]
        return tensor
