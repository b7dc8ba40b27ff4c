"""The attention back end that runs `attention.c`, on a CPU.

The C walks from each row through its ancestors and its cached prefix, and reads their keys and values where they lie,
in the layer's KV buffer and in the pool. So laying a layer out takes no more than putting the forest into int32 arrays.
"""

from ctypes import Structure, byref, c_float, c_int32, c_int64, c_void_p
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from steerline_server.engines.planner.indices import Rows
from steerline_server.engines.torch.attention.interface import (
    NO_WINDOW,
    AttentionContext,
    Forest,
    LayerLayout,
    RowChunk,
    Scoring,
    cut_rows,
)
from steerline_server.engines.torch.attention.links import Links, links_of
from steerline_server.engines.torch.kernels.library import Kernels

DIM_STEP = 8  # the C takes a head's width in steps of up to this many numbers, so the width must be a multiple of it
_CPU = torch.device("cpu")


class StridedRows(NamedTuple):
    """Where the C finds a chunk's queries, keys or values: [rows, heads, dim], with each row contiguous.

    It does not keep their tensor alive.
    """

    address: int  # of the first row
    stride: int  # from one row to the next, in elements


class LayerView(Structure):
    """The `layer_view` of attention.h."""

    _fields_ = (
        ("subtree_end", c_void_p),
        ("position", c_void_p),
        ("parent", c_void_p),
        ("prefix_start", c_void_p),
        ("prefix_slots", c_void_p),
        ("buffer", c_void_p),
        ("pool", c_void_p),
        ("angles", c_void_p),
        ("sinks", c_void_p),
        ("kv_heads", c_int64),
        ("groups", c_int64),
        ("dim", c_int64),
        ("window", c_int32),
        ("scale", c_float),
        ("cap", c_float),
    )


class ChunkView(Structure):
    """The `chunk_view` of attention.h."""

    _fields_ = (
        ("rows", c_void_p),
        ("count", c_int64),
        ("q", c_void_p),
        ("k", c_void_p),
        ("v", c_void_p),
        ("q_stride", c_int64),
        ("k_stride", c_int64),
        ("v_stride", c_int64),
        ("out", c_void_p),
    )


@dataclass(frozen=True)
class CompiledChunk(RowChunk):
    rows: torch.Tensor  # int32 [count]: in the forest, ascending
    links: Links  # which a layer's chunks share


def layer_view(context: AttentionContext, query_heads: int, scoring: Scoring, angles: torch.Tensor | None) -> LayerView:
    """Describes the context's layer to the C. The caller keeps the arguments alive, and any sinks are float32."""
    assert isinstance(context.chunk, CompiledChunk)
    links = context.chunk.links
    _, _, kv_heads, dim = context.buffer.shape
    return LayerView(
        subtree_end=links.subtree_end.data_ptr(),
        position=links.position.data_ptr(),
        parent=links.parent.data_ptr(),
        prefix_start=links.prefix_start.data_ptr(),
        prefix_slots=links.prefix_slots.data_ptr(),
        buffer=context.buffer.data_ptr(),
        pool=context.pool.data_ptr(),
        angles=None if angles is None else angles.data_ptr(),
        sinks=None if scoring.sinks is None else scoring.sinks.data_ptr(),
        kv_heads=kv_heads,
        groups=query_heads // kv_heads,
        dim=dim,
        window=min(context.window or NO_WINDOW, NO_WINDOW),
        scale=scoring.scale,
        cap=scoring.cap or 0.0,  # to the C, a cap of 0 is none
    )


class CompiledAttention:
    """The AttentionBackend on `attention.c`."""

    name = "attention.c"

    def __init__(self, kernels: Kernels, chunk_rows: int) -> None:
        self._kernels = kernels
        self._chunk_rows = chunk_rows

    def lay_out(self, forest: Forest, kv_only: Rows, attending: Rows) -> LayerLayout:
        links = links_of(forest, _CPU)

        def chunk(rows: Rows, attends: bool) -> RowChunk:
            position = torch.from_numpy(forest.position[rows])
            return CompiledChunk(len(rows), position, attends, torch.from_numpy(rows.astype(np.int32)), links)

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
        assert isinstance(chunk, CompiledChunk)
        dim = context.buffer.shape[-1]
        output = context.buffer.new_empty(1, chunk.count, query_heads * dim)
        if scoring.sinks is not None:
            scoring = replace(scoring, sinks=scoring.sinks.float().contiguous())
        layer = layer_view(context, query_heads, scoring, angles)
        rows = ChunkView(
            rows=chunk.rows.data_ptr(),
            count=chunk.count,
            q=q.address,
            k=k.address,
            v=v.address,
            q_stride=q.stride,
            k_stride=k.stride,
            v_stride=v.stride,
            out=output.data_ptr() if chunk.attends else None,  # without an output, it only stores the keys and values
        )
        self._kernels.attend(byref(layer), byref(rows))
        return output


def _with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, [rows, heads, dim], if each row's heads lie one after another; and otherwise such a copy."""
    _, head_stride, element_stride = tensor.stride()
    if head_stride == tensor.shape[2] and element_stride == 1:
        return tensor
    return tensor.contiguous()
