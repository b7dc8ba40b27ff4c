"""The attention back end on `attention.c`."""

import numpy as np
import torch

from steerline_server.engines.planner.trees import NONE, Index
from steerline_server.engines.torch.attention.interface import AttentionContext, Chunk, Forest, Layout, Scoring
from steerline_server.engines.torch.kernels.library import Kernels

DIM_STEP = 8  # a head's width must be a multiple of this
_NO_WINDOW = 1 << 30


class CompiledAttention:
    name = "attention.c"

    def __init__(self, kernels: Kernels, chunk_rows: int) -> None:
        self._kernels, self._chunk_rows = kernels, chunk_rows

    def lay_out(self, forest: Forest, lending: Index, attending: Index) -> Layout:
        begins = np.array([*np.cumsum([0, *map(len, forest.pasts)]), NONE])
        links = _ints([forest.end, forest.position, forest.parent, begins[forest.past]])
        cells = _ints(np.concatenate([*forest.pasts, [0]]))

        def chunks(rows: Index, attends: bool) -> list[Chunk]:
            parts = (rows[at : at + self._chunk_rows] for at in range(0, len(rows), self._chunk_rows))
            return [
                Chunk(len(p), torch.from_numpy(forest.position[p]), (links, cells, _ints(p)), attends) for p in parts
            ]

        return Layout(chunks(lending, False), chunks(attending, True), len(forest.end))

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: AttentionContext, scoring: Scoring
    ) -> torch.Tensor:
        if not q.dtype == k.dtype == v.dtype == self._kernels.dtype or not (
            k.shape == v.shape == (context.chunk.count, *context.buffer.shape[2:]) and q.shape[::2] == k.shape[::2]
        ):
            raise TypeError(f"attention.c would misread {q.dtype} {list(q.shape)}, {list(k.shape)}, {list(v.shape)}")
        q, k, v = (part if part.stride()[1:] == (part.shape[2], 1) else part.contiguous() for part in (q, k, v))
        pointers, strides = [part.data_ptr() for part in (q, k, v)], [part.stride(0) for part in (q, k, v)]
        return self.call(pointers, strides, q.shape[1], context, scoring, None).view(q.shape)

    def call(
        self,
        pointers: list[int],
        strides: list[int],
        query_heads: int,
        context: AttentionContext,
        scoring: Scoring,
        angles: torch.Tensor | None,
    ) -> torch.Tensor:
        """From where q, k and v lie, unchecked, to [1, rows, query heads * dim]. It rotates q and k by `angles`."""
        chunk, (rows, _, heads, dim) = context.chunk, context.buffer.shape
        out = context.buffer.new_empty(1, chunk.count, query_heads * dim)
        sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
        self._kernels.attend(
            out.data_ptr() if chunk.attends else None,
            *pointers,
            context.buffer.data_ptr(),
            context.pool.data_ptr(),
            None if angles is None else angles.data_ptr(),
            None if sinks is None else sinks.data_ptr(),
            *[table.data_ptr() for table in chunk.layout],
            *(chunk.count, rows, *strides, heads, query_heads // heads, dim),
            min(context.window or _NO_WINDOW, _NO_WINDOW),
            scoring.scale,
            scoring.cap or 0.0,
        )
        return out


def _ints(array: Index | list[Index]) -> torch.Tensor:
    return torch.from_numpy(np.array(array, np.int32))
