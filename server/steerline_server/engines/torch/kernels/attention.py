"""The attention back end that runs `attention.c`, on a CPU.

The C walks from each row through its ancestors and its cached prefix, and reads their keys and values where they lie,
in the layer's KV buffer and in the pool. So laying a layer out takes no more than putting the forest into int32 arrays.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from steerline_server.engines.planner.indices import NO_ENTRY, Rows
from steerline_server.engines.torch.attention.interface import (
    AttentionContext,
    Forest,
    LayerLayout,
    RowChunk,
    Scoring,
    cut_rows,
)
from steerline_server.engines.torch.kernels.library import Kernels

DIM_STEP = 8  # the C takes a head's width in steps of up to this many numbers, so the width must be a multiple of it
_NO_WINDOW = 1 << 30  # a sliding window that is longer than any sequence, and fits an int32


class StridedRows(NamedTuple):
    """Where the C finds a chunk's queries, keys or values: [rows, heads, dim], with each row contiguous.

    It does not keep their tensor alive.
    """

    address: int  # of the first row
    stride: int  # from one row to the next, in elements


@dataclass(frozen=True)
class _CompiledChunk(RowChunk):
    """Its tensors are int32. A layer's chunks share `links` and `prefix_slots`."""

    rows: torch.Tensor  # [count]: in the forest, ascending
    # [4, the forest's rows]: each row's subtree_end, position and parent, and where its cached prefix starts in
    # `prefix_slots`, or NO_ENTRY
    links: torch.Tensor
    prefix_slots: torch.Tensor  # the slots of all the forest's cached prefixes, one prefix after another


class CompiledAttention:
    """The AttentionBackend on `attention.c`."""

    name = "attention.c"

    def __init__(self, kernels: Kernels, chunk_rows: int) -> None:
        self._kernels = kernels
        self._chunk_rows = chunk_rows

    def lay_out(self, forest: Forest, kv_only: Rows, attending: Rows) -> LayerLayout:
        # The spare slot at the end is never read. It gives a forest without prefixes an array to point to.
        prefix_slots = _int32(np.concatenate([*forest.prefixes, [0]]))
        start_of_prefix = np.cumsum([0, *map(len, forest.prefixes)])
        prefix_start = np.where(forest.prefix == NO_ENTRY, NO_ENTRY, start_of_prefix[forest.prefix])  # [rows]
        links = _int32([forest.subtree_end, forest.position, forest.parent, prefix_start])

        def chunk(rows: Rows, attends: bool) -> RowChunk:
            position = torch.from_numpy(forest.position[rows])
            return _CompiledChunk(len(rows), position, attends, _int32(rows), links, prefix_slots)

        return LayerLayout(
            kv_only=[chunk(rows, attends=False) for rows in cut_rows(kv_only, self._chunk_rows)],
            attending=[chunk(rows, attends=True) for rows in cut_rows(attending, self._chunk_rows)],
            row_count=forest.row_count,
        )

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: AttentionContext, scoring: Scoring
    ) -> torch.Tensor:
        _, _, kv_heads, dim = context.buffer.shape
        row_count = context.chunk.count
        query_heads = q.shape[1]
        dtypes_fit = q.dtype == k.dtype == v.dtype == self._kernels.dtype
        shapes_fit = q.shape == (row_count, query_heads, dim) and k.shape == v.shape == (row_count, kv_heads, dim)
        if not (dtypes_fit and shapes_fit):
            raise TypeError(f"attention.c would misread {q.dtype} {list(q.shape)}, {list(k.shape)}, {list(v.shape)}")
        q, k, v = map(_with_contiguous_rows, (q, k, v))  # these names keep any copy alive while the C reads it
        q_rows, k_rows, v_rows = (StridedRows(tensor.data_ptr(), tensor.stride(0)) for tensor in (q, k, v))
        output = self.attend_unchecked(q_rows, k_rows, v_rows, query_heads, context, scoring, angles=None)
        return output.view(q.shape)

    def attend_unchecked(
        self,
        q: StridedRows,
        k: StridedRows,
        v: StridedRows,
        query_heads: int,
        context: AttentionContext,
        scoring: Scoring,
        angles: torch.Tensor | None,
    ) -> torch.Tensor:
        """Does what `attend` does, from bare addresses, and returns [1, rows, query heads * dim].

        With `angles`, the rotary embedding's cosines and sines as float32 [positions, 2, dim], it first rotates the
        queries and the keys.
        """
        chunk = context.chunk
        assert isinstance(chunk, _CompiledChunk)
        layer_rows, _, kv_heads, dim = context.buffer.shape
        output = context.buffer.new_empty(1, chunk.count, query_heads * dim)
        sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
        self._kernels.attend(
            output.data_ptr() if chunk.attends else None,  # without an output, it only stores the keys and values
            q.address,
            k.address,
            v.address,
            context.buffer.data_ptr(),
            context.pool.data_ptr(),
            None if angles is None else angles.data_ptr(),
            None if sinks is None else sinks.data_ptr(),
            chunk.links.data_ptr(),
            chunk.prefix_slots.data_ptr(),
            chunk.rows.data_ptr(),
            chunk.count,
            layer_rows,
            q.stride,
            k.stride,
            v.stride,
            kv_heads,
            query_heads // kv_heads,
            dim,
            min(context.window or _NO_WINDOW, _NO_WINDOW),
            scoring.scale,
            scoring.cap or 0.0,  # to the C, a cap of 0 is none
        )
        return output


def _with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, [rows, heads, dim], if each row's heads lie one after another; and otherwise such a copy."""
    _, head_stride, element_stride = tensor.stride()
    if head_stride == tensor.shape[2] and element_stride == 1:
        return tensor
    return tensor.contiguous()


def _int32(array: ArrayLike) -> torch.Tensor:
    return torch.from_numpy(np.array(array, np.int32))
