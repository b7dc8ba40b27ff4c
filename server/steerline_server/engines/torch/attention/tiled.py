"""Attention in PyTorch, on any device, at a cost that follows each row's own history and not the size of the batch.

Rows are in depth-first order. So all that a run of rows with one past (a tile) can see is the history of its first row,
and the run itself. Tiles of like shape go through one batched call.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from steerline_server.engines.planner.trees import NONE, Index
from steerline_server.engines.torch.attention.interface import AttentionContext, Chunk, Forest, Layout, Scoring
from steerline_server.engines.torch.copies import upload

_KEYS_PER_CALL = 1 << 15  # bounds the gathered keys and values
_KEY_STEP = 16  # CUDA wants aligned masks


@dataclass(frozen=True)
class _Bucket:
    queries: torch.Tensor  # [tiles, size]: places in the chunk
    keys: torch.Tensor  # [tiles, keys]: places in the KV buffer
    query_marks: torch.Tensor  # [2, tiles, size, 1]: row and position
    key_marks: torch.Tensor  # [3, tiles, 1, keys]: the first row that sees it, the end of those, and its position
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict, init=False)  # by sliding window
    _by_head: list[torch.Tensor] = field(default_factory=list, init=False)

    def by_head(self, heads: int) -> list[torch.Tensor]:
        """Places among all rows' key heads: the queries [tiles, heads, size], and [2, tiles, heads, keys]."""
        if not self._by_head:
            each = torch.arange(2 * heads, device=self.keys.device).view(2, 1, heads, 1)
            self._by_head.extend([self.queries[:, None] * heads + each[0], self.keys[:, None] * 2 * heads + each])
        return self._by_head

    def mask(self, window: int | None) -> torch.Tensor:
        """[tiles, 1, size, 1, keys]"""
        if window not in self.masks:
            (row, position), (first, end, key_position) = self.query_marks, self.key_marks
            visible = (first <= row) & (row < end)
            if window is not None:
                visible &= key_position > position - window
            self.masks[window] = visible[:, None, :, None]
        return self.masks[window]


class TiledAttention:
    name = "torch-attention"

    def __init__(self, chunk_rows: int, device: torch.device) -> None:
        self._chunk_rows, self._device = chunk_rows, device

    def lay_out(self, forest: Forest, lending: Index, attending: Index) -> Layout:
        used = [forest.pasts[past] for past in np.unique(forest.past[attending]) if past != NONE]
        cells = np.unique(np.concatenate(used)) if used else np.zeros(0, np.int64)

        def chunks(rows: Index, attends: bool) -> list[Chunk]:
            parts = (rows[at : at + self._chunk_rows] for at in range(0, len(rows), self._chunk_rows))
            return [
                Chunk(
                    count=len(part),
                    position=upload(forest.position[part], self._device),
                    layout=(upload(part, self._device), self._buckets(forest, part, cells) if attends else []),
                    attends=attends,
                )
                for part in parts
            ]

        gathered = upload(cells, self._device) if used else None
        return Layout(chunks(lending, False), chunks(attending, True), len(forest.end), gathered)

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: AttentionContext, scoring: Scoring
    ) -> torch.Tensor:
        (rows, buckets), (heads, dim) = context.chunk.layout, k.shape[1:]
        context.buffer.index_copy_(0, rows, torch.stack([k, v], 1))
        # The query heads that share a key head are laid along the tile, so keys are never repeated.
        grouped = q.reshape(len(q) * heads, -1, dim)  # [rows * kv heads, groups, dim]
        stored, out = context.buffer.view(-1, dim), torch.empty_like(grouped)
        for bucket in buckets:
            queries, both = bucket.by_head(heads)
            keys, values = _gather(stored, both)
            attended = _attend(_gather(grouped, queries), keys, values, bucket.mask(context.window), scoring)
            out.index_copy_(0, queries.flatten(), attended.reshape(-1, *grouped.shape[1:]))
        return out.view(q.shape)

    def _buckets(self, forest: Forest, rows: Index, cells: Index) -> list[_Bucket]:
        count, depth = len(forest.end), forest.position[rows].mean()
        size = 32 if depth < 256 else 64 if depth < 512 else 256
        starts = np.flatnonzero(np.diff(rows // size, prepend=-1) | np.diff(forest.past[rows], prepend=0))
        counts = np.diff(starts, append=len(rows))
        firsts, lasts = rows[starts], rows[starts + counts - 1]
        history = forest.position[firsts]
        widths = -(-(history + lasts - firsts + 1) // _KEY_STEP) * _KEY_STEP
        # A tile's keys: its history, by position; then its own rows; then padding.
        keys = np.arange(widths.max()) + (firsts - history)[:, None]
        padding, keys = keys > lasts[:, None], np.minimum(keys, lasts[:, None])
        # Row k is in the history of the tiles that start after it and before end[k].
        after = firsts.searchsorted(np.arange(count), "right")
        spans = np.maximum(firsts.searchsorted(forest.end) - after, 0)
        ancestor = np.repeat(np.arange(count), spans)
        tile = after[ancestor] + np.arange(len(ancestor)) - np.repeat(spans.cumsum() - spans, spans)
        keys[tile, forest.position[ancestor]] = ancestor
        for past in set(forest.past[firsts].tolist()) - {NONE}:
            keys[forest.past[firsts] == past, : len(forest.pasts[past])] = count + cells.searchsorted(
                forest.pasts[past]
            )
        own = np.minimum(keys, count - 1)
        marks = np.stack([own, forest.end[own] * ~padding, forest.position[own]])
        marks = np.where(
            keys < count, marks, np.stack(np.broadcast_arrays(0, count, np.arange(keys.shape[1])))[:, None]
        )

        buckets = []
        classes = np.ceil(2 * np.log2(widths)) * 64 + np.ceil(np.log2(counts) / 2)
        for value in np.unique(classes):
            alike = np.flatnonzero(classes == value)
            width, height = widths[alike].max(), counts[alike].max()
            step = max(1, _KEYS_PER_CALL // width)
            for chosen in (alike[at : at + step] for at in range(0, len(alike), step)):
                queries = starts[chosen, None] + np.minimum(np.arange(height), counts[chosen, None] - 1)
                query_marks = np.stack([rows[queries], forest.position[rows[queries]]])[..., None]
                parts = queries, keys[chosen, :width], query_marks, marks[:, chosen, None, :width]
                buckets.append(_Bucket(*(upload(np.ascontiguousarray(part), self._device) for part in parts)))
        return buckets


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """q: [tiles, kv heads, size, groups, dim]; k and v: [tiles, kv heads, keys, dim]"""
    mask = visible.expand(-1, -1, -1, q.shape[3], -1).flatten(2, 3)
    if not scoring.cap and scoring.sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(q.flatten(2, 3), k, v, mask, scale=scoring.scale)
    scores = (q.flatten(2, 3) @ k.mT).float() * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks.float().view(q.shape[1], -1).repeat(1, q.shape[2])[..., None])
    return (scores - total).exp().to(v.dtype) @ v


def _gather(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """A faster `rows[index]`."""
    return rows.index_select(0, index.flatten()).view(*index.shape, *rows.shape[1:])
