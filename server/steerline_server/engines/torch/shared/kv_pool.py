"""The tensor behind the KV cache's cells."""

import math
from collections import defaultdict

import numpy as np
import torch

from steerline_server.engines.base import CacheInfo
from steerline_server.engines.cache.pool_stream import Sliding
from steerline_server.engines.cache.trie import KVCache
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.steps import Moves

_NODE_BYTES = 512  # what the trie spends on a cell


def cell_bytes(decoder: Decoder) -> int:
    heads, dim = decoder.kv_shape
    return int(decoder.layers * 2 * heads * dim * decoder.dtype.itemsize + _NODE_BYTES)


class KVPool:
    def __init__(self, decoder: Decoder, budget: int, prefix_budget: int) -> None:
        self._hidden, self._width = decoder.hidden, 2 * decoder.kv_shape[0] * decoder.kv_shape[1]
        self._cell_bytes, self._budgets = cell_bytes(decoder), (budget, min(prefix_budget, budget))
        self.cache = KVCache(*(size // self._cell_bytes for size in self._budgets))
        # A token's hidden state is float32 whatever the keys are, and lies in its cells byte for byte.
        self._floats_per_cell = self._width * decoder.dtype.itemsize // 4
        self.state_cells = math.ceil(self._hidden / self._floats_per_cell)
        shape = decoder.layers, self.cache.capacity, self._width
        self._cells = torch.empty(shape, dtype=decoder.dtype, device=decoder.device)
        # In memory, each layer of full attention is followed by as many sliding ones. Their part of a cell is its to
        # reuse: its row `part * capacity + cell`.
        full = [layer for layer, window in enumerate(decoder.windows) if not window]
        self._full, self._parts = len(full), decoder.layers // max(len(full), 1)
        others = (at for at in range(decoder.layers) if at % self._parts or at >= len(full) * self._parts)
        starts = [next(others) if window else full.index(at) * self._parts for at, window in enumerate(decoder.windows)]
        self.layers = [
            self._cells[start : start + (1 if window else self._parts)].flatten(0, 1)
            for start, window in zip(starts, decoder.windows, strict=True)
        ]
        window = max(one or 0 for one in decoder.windows)
        self.sliding = Sliding(window, self._parts if full else 0) if window else None

    def info(self) -> CacheInfo:
        cache = self.cache
        return CacheInfo(*self._budgets, cache.used * self._cell_bytes, cache.queried_tokens, cache.hit_tokens)

    def store_kv(self, layer: int, buffer: torch.Tensor, moves: Moves) -> None:
        self.layers[layer].index_copy_(0, moves.cells, buffer.index_select(0, moves.places).flatten(1))

    def store_states(self, layer: int, h: torch.Tensor, moves: Moves) -> None:
        padded = torch.nn.functional.pad(h.index_select(0, moves.places), (0, -self._hidden % self._floats_per_cell))
        self.layers[layer].view(torch.float32).index_copy_(0, moves.cells, padded.view(-1, self._floats_per_cell))

    def load_states(self, layer: int, cells: torch.Tensor) -> torch.Tensor:
        padded = self.layers[layer].view(torch.float32).index_select(0, cells)
        return padded.view(-1, self.state_cells * self._floats_per_cell)[:, : self._hidden]

    def copy(self, copies: list[tuple[int, int, int]]) -> None:
        """From a cell to a cell, as far as a layer."""
        by_layer = defaultdict(list)
        for source, target, last in copies:
            by_layer[last].append((source, target))
        for last, pairs in by_layer.items():
            sources, targets = upload(np.array(pairs).T.copy(), self._cells.device)
            for layer in self.layers[: last + 1]:
                layer.index_copy_(0, targets, layer.index_select(0, sources))

    def pack(self, packs: list[tuple[int, int]]) -> None:
        """Copies a cell's layers of full attention over another's sliding layers, which the window has passed."""
        if packs:
            sources, targets = upload(np.array(packs).T.copy(), self._cells.device)
            full = self._cells[: self._full * self._parts].view(self._full, -1, self._width)
            full.index_copy_(1, targets, full.index_select(1, sources))
