"""Attention's weights on the shared path, from a layer's queries and its keys in the KV buffer and the pool."""

from typing import NamedTuple

import numpy as np
import torch

from steerline_server.engines.planner.indices import NO_ENTRY, Places, Rows
from steerline_server.engines.torch.attention.interface import AttentionContext, Forest, Scoring
from steerline_server.engines.torch.attention.weights import QueriesAndKeys, TakeWeights, causal_mask
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.site_hooks import StateRead


class QueryRows(NamedTuple):
    """Some tokens of one sequence, in order. Each array is [queries]."""

    rows: Rows  # in the layer's forest
    places: Places  # among the layer's attending rows


class AttentionRead:
    """Hands the weights of one sequence's queries to `take`, once the chunk that has the last of them has attended.

    The others' histories are the start of the last one's. So its history has every key that is needed.
    """

    def __init__(
        self, forest: Forest, queries: QueryRows, heads: torch.Tensor | None, take: TakeWeights, device: torch.device
    ) -> None:
        self._heads = heads
        self._take = take
        self._positions = upload(forest.position[queries.rows], device)
        last = queries.rows[-1]
        self._history_rows = upload(np.flatnonzero(forest.subtree_end[: last + 1] > last), device)  # itself included
        self._history_slots = None
        if forest.prefix[last] != NO_ENTRY:
            self._history_slots = upload(forest.prefixes[forest.prefix[last]], device)
        self._gathered: list[torch.Tensor] = []  # the queries, from when all have come until they are used
        self._queries = StateRead(queries.places, self._gathered.append, device)

    def apply(self, q: torch.Tensor, start: int, context: AttentionContext, scoring: Scoring) -> None:
        """`q` is [rows, query heads, dim]: the queries of the attending rows from the place `start` on."""
        self._queries.apply(q, start)
        if not self._gathered:
            return
        inputs = QueriesAndKeys(self._gathered.pop(), self._keys(context), scoring).of_heads(self._heads)
        for run in inputs.runs():
            mask = causal_mask(self._positions[run], len(inputs.k), context.window)
            self._take(run, inputs.weights(run, mask))

    def _keys(self, context: AttentionContext) -> torch.Tensor:
        """Returns [the last query's position + 1, kv heads, dim]."""
        computed = context.buffer[:, 0].index_select(0, self._history_rows)
        if self._history_slots is None:
            return computed
        pool = context.pool.unflatten(1, context.buffer.shape[1:])  # [slots, 2, kv heads, dim]
        return torch.cat([pool[:, 0].index_select(0, self._history_slots), computed])
