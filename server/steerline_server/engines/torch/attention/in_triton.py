"""The attention back end for a GPU, on the kernel in `triton_kernel.py`. It reads keys where they lie in the pool."""

from dataclasses import dataclass

import numpy as np
import torch

from steerline_server.engines.planner.indices import NO_ENTRY, Rows
from steerline_server.engines.torch.attention.interface import AttentionContext, Forest, LayerLayout, RowChunk, Scoring
from steerline_server.engines.torch.attention.links import Links, links_of
from steerline_server.engines.torch.copies import upload

# How many queries a tile holds. Few are for a step of generations, in which each row has a prefix of its own.
FEW_LANES = 16
MANY_LANES = 64


@dataclass(frozen=True)
class TritonChunk(RowChunk):
    """As in attention.c, query number r * groups + g is that of its row r, in a kv head's g-th query head."""

    rows: torch.Tensor  # [count]: in the forest, ascending
    links: Links
    # [tiles, 3]: each tile's first query, the query after its last, and the length of its cached prefix
    tiles: torch.Tensor
    lanes: int


class TritonAttention:
    """An AttentionBackend. Each of the model's kv heads serves `groups` query heads."""

    name = "triton-attention"

    def __init__(self, groups: int, device: torch.device) -> None:
        self._groups = groups
        self._device = device

    def lay_out(self, forest: Forest, kv_only: Rows, attending: Rows) -> LayerLayout:
        links = links_of(forest, self._device)
        return LayerLayout(
            kv_only=[self._chunk(forest, links, kv_only, attends=False)] if len(kv_only) else [],
            attending=[self._chunk(forest, links, attending, attends=True)] if len(attending) else [],
            row_count=forest.row_count,
        )

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: AttentionContext, scoring: Scoring
    ) -> torch.Tensor:
        chunk = context.chunk
        assert isinstance(chunk, TritonChunk)
        if q.shape[1] != k.shape[1] * self._groups:
            raise TypeError(f"{q.shape[1]} query heads are not {self._groups} for each of {k.shape[1]} kv heads")
        context.store(chunk.rows, k, v)
        output = q.new_empty(q.shape)
        if chunk.attends:
            from steerline_server.engines.torch.attention import triton_kernel  # only PyTorch for CUDA brings Triton

            triton_kernel.launch(output, q.contiguous(), context, scoring)
        return output

    def _chunk(self, forest: Forest, links: Links, rows: Rows, attends: bool) -> TritonChunk:
        """Cuts the queries into tiles. A *run* is consecutive rows with one cached prefix, and no tile spans two."""
        prefix = forest.prefix[rows]
        run_starts = np.flatnonzero(np.diff(prefix, prepend=NO_ENTRY - 1))  # among the chunk's rows
        first_query = run_starts * self._groups  # each of these is [runs]
        queries_end = np.append(run_starts[1:], len(rows)) * self._groups
        prefix_length = forest.prefix_lengths(rows[run_starts])

        lanes = FEW_LANES if (queries_end - first_query).max() <= FEW_LANES else MANY_LANES
        tile_count = (queries_end - first_query + lanes - 1) // lanes
        run = np.repeat(np.arange(len(run_starts)), tile_count)  # each of these is [tiles]
        nth_in_run = np.arange(len(run)) - (tile_count.cumsum() - tile_count)[run]
        tile_start = first_query[run] + nth_in_run * lanes
        tile_end = np.minimum(tile_start + lanes, queries_end[run])
        tiles = np.stack([tile_start, tile_end, prefix_length[run]], 1).astype(np.int32)

        position, rows_on_device = upload(np.stack([forest.position[rows], rows]), self._device)
        return TritonChunk(len(rows), position, attends, rows_on_device, links, upload(tiles, self._device), lanes)
