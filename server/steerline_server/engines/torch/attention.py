"""Attention over a tree of rows, at a cost that follows each row's own history and not the size of the batch.

Rows are in depth-first order. So all that a run of consecutive rows (a tile) can see is the history of its first row,
and the tile itself. Tiles with histories of like length go through one batched call. For the same reason a layer can
take its rows a slab of tiles at a time, keeping only the earlier slabs' keys and values.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.plan import Index

NAME = "steerline_tree"
_KEYS_PER_CALL = 1 << 15  # bounds the gathered keys and values
_KEY_STEP = 16  # CUDA wants aligned masks


@dataclass(frozen=True)
class _Bucket:
    queries: torch.Tensor  # [tiles, size]: rows
    keys: torch.Tensor  # [tiles, keys]: rows
    key_ends: torch.Tensor  # [tiles, keys]: 0 for padding
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict, init=False)  # by sliding window

    def mask(self, position: torch.Tensor, window: int | None) -> torch.Tensor:
        """[tiles, 1, size, 1, keys]"""
        if window not in self.masks:
            query, key = self.queries[:, :, None], self.keys[:, None, :]
            visible = (key <= query) & (query < self.key_ends[:, None, :])
            if window is not None:
                visible &= position[key] > position[query] - window
            self.masks[window] = visible[:, None, :, None]
        return self.masks[window]


@dataclass(frozen=True)
class Slab:
    rows: slice
    buckets: list[_Bucket]
    position: torch.Tensor  # of all the layer's rows


def make_slabs(end: Index, position: Index, slab_rows: int, device: torch.device) -> list[Slab]:
    """The layout of attention for the rows of one layer, given each row's subtree end and position."""
    count, depth = len(end), position.mean()
    size = min(count, 32 if depth < 256 else 64 if depth < 512 else 256)
    firsts = np.arange(0, count, size)
    # Row k is in the history of the tiles that start after it and before end[k].
    start = np.arange(count) // size + 1
    spans = np.maximum((end - 1) // size + 1 - start, 0)
    ancestor = np.repeat(np.arange(count), spans)
    tile = start[ancestor] + np.arange(len(ancestor)) - np.repeat(spans.cumsum() - spans, spans)
    history = position[firsts]
    widths = -(-(history + size) // _KEY_STEP) * _KEY_STEP
    keys = np.arange(widths.max()) + (firsts - history)[:, None]
    keys[tile, position[ancestor]] = ancestor
    queries = np.minimum(firsts[:, None] + np.arange(size), count - 1)
    # Padding repeats the tile's last row, since later rows may have no keys yet.
    padding, keys = keys > queries[:, -1:], np.minimum(keys, queries[:, -1:])
    key_ends = np.where(padding, 0, end[keys])

    slabs, positions = [], upload(position, device)
    length_class, per_slab = np.ceil(2 * np.log2(history + size)), max(1, slab_rows // size)
    for first in range(0, len(firsts), per_slab):
        classes, buckets = length_class[first : first + per_slab], []
        for value in np.unique(classes):
            alike = first + np.flatnonzero(classes == value)
            width = widths[alike].max()
            step = max(1, _KEYS_PER_CALL // width)
            for at in range(0, len(alike), step):
                chosen = alike[at : at + step]
                parts = (queries[chosen], keys[chosen, :width], key_ends[chosen, :width])
                buckets.append(_Bucket(*(upload(part, device) for part in parts)))
        slabs.append(Slab(slice(first * size, min((first + per_slab) * size, count)), buckets, positions))
    return slabs


def tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, the slab's rows, dim]
    key: torch.Tensor,  # [1, kv heads, the slab's rows, dim]
    value: torch.Tensor,
    attention_mask: None,
    *,  # No **kwargs: an argument that we do not know, such as a soft cap, must fail rather than be ignored.
    slab: Slab,
    seen: torch.Tensor,  # [2, the layer's rows, kv heads, dim]: keys and values, filled up to this slab
    scaling: float,
    dropout: float,
    sliding_window: int | None = None,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or dropout:
        raise TypeError("tree attention takes no mask and no dropout")
    k, v = seen
    k[slab.rows], v[slab.rows] = key[0].transpose(0, 1), value[0].transpose(0, 1)
    # The query heads that share a key head are laid along the tile, so keys are never repeated.
    heads, dim = k.shape[1:]
    q = query[0].transpose(0, 1).reshape(query.shape[2] * heads, -1, dim)  # [rows * kv heads, groups, dim]
    k, v, out = k.flatten(0, 1), v.flatten(0, 1), torch.empty_like(q)
    each_head = torch.arange(heads, device=q.device)[:, None]
    for bucket in slab.buckets:
        queries, keys = (rows[:, None] * heads + each_head for rows in (bucket.queries - slab.rows.start, bucket.keys))
        parts = _gather(q, queries), _gather(k, keys), _gather(v, keys), bucket.mask(slab.position, sliding_window)
        attended = _attend(*parts, scaling)
        out.index_copy_(0, queries.flatten(), attended.reshape(-1, *q.shape[1:]))
    return out.view(1, -1, *query.shape[1::2]), None


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, scale: float) -> torch.Tensor:
    """q: [tiles, kv heads, size, groups, dim]; k and v: [tiles, kv heads, keys, dim]"""
    mask = visible.expand(-1, -1, -1, q.shape[3], -1).flatten(2, 3)
    return torch.nn.functional.scaled_dot_product_attention(q.flatten(2, 3), k, v, mask, scale=scale)


def _gather(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """A faster `rows[index]`."""
    return rows.index_select(0, index.flatten()).view(*index.shape, *rows.shape[1:])


class TorchAttention:
    """A block's own attention module, on any device."""

    def __init__(self, slab_rows: int, device: torch.device) -> None:
        self._slab_rows, self._device = slab_rows, device

    def slabs(self, end: Index, position: Index) -> list[Slab]:
        return make_slabs(end, position, self._slab_rows, self._device)

    def angles(self, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return cos, sin

    def memory(self, module: Any, h: torch.Tensor) -> torch.Tensor:
        """For the keys and values of a layer's rows."""
        return h.new_empty(2, len(h), module.config.num_key_value_heads, module.head_dim)

    def attend(self, module: Any, x: torch.Tensor, angles: Any, slab: Slab, seen: Any) -> Any:
        own = tuple(table.index_select(1, slab.position[slab.rows]) for table in angles)
        return module(x[None], own, attention_mask=None, instead=partial(tree_attention, slab=slab, seen=seen))[0][0]


def attention_settings(module: Any, dtype: torch.dtype) -> tuple[float, int | None]:
    """The scaling and the sliding window that a module asks of its attention function. Any other wish is refused."""
    asked = []

    def listen(
        _: Any, q: Any, k: Any, v: Any, mask: None, *, scaling: float, dropout: float, sliding_window: Any = None
    ) -> Any:
        asked.append((float(scaling), sliding_window))
        return q, None

    x, angle = (torch.zeros(1, 1, width, dtype=dtype) for width in (module.config.hidden_size, module.head_dim))
    module(x, (angle, angle), attention_mask=None, instead=listen)
    return asked[0]


def _attention(*args: Any, instead: Any = sdpa_attention_forward, **kwargs: Any) -> Any:
    """Generation calls the same model in the ordinary way."""
    return instead(*args, **kwargs)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
