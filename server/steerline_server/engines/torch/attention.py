"""Attention over a tree of rows, at a cost that follows each row's own history and not the size of the batch.

Rows are in depth-first order. So all that a run of consecutive rows (a tile) can see is the history of its first row,
and the tile itself. Tiles with histories of like length go through one batched call. For the same reason a layer can
take its rows a slab of tiles at a time, keeping only the earlier slabs' keys and values.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.packed import runs_on_onednn
from steerline_server.engines.torch.plan import Index

NAME = "steerline_tree"
_KEYS_PER_CALL = 1 << 15  # bounds the gathered keys and values
_KEY_STEP = 16  # oneDNN compiles a kernel for each shape, and CUDA wants aligned masks
_SCORES_AT_ONCE = 1 << 25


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
    own = None
    if q.dtype == torch.bfloat16 and runs_on_onednn(q):
        own = torch.linalg.vecdot(q, k[slab.rows].view(-1, 1, dim)).mul_(scaling)
    k, v, out = k.flatten(0, 1), v.flatten(0, 1), torch.empty_like(q)
    each_head = torch.arange(heads, device=q.device)[:, None]
    for bucket in slab.buckets:
        queries, keys = (rows[:, None] * heads + each_head for rows in (bucket.queries - slab.rows.start, bucket.keys))
        parts = _gather(q, queries), _gather(k, keys), _gather(v, keys), bucket.mask(slab.position, sliding_window)
        if own is not None and queries.numel() * q.shape[1] * keys.shape[2] <= _SCORES_AT_ONCE:
            attended = _by_products(*parts, scaling, _gather(own, queries))
        else:
            attended = _by_kernel(*parts, scaling)
        out.index_copy_(0, queries.flatten(), attended.reshape(-1, *q.shape[1:]))
    return out.view(1, -1, *query.shape[1::2]), None


def _by_kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, scale: float) -> torch.Tensor:
    """q: [tiles, kv heads, size, groups, dim]; k and v: [tiles, kv heads, keys, dim]"""
    mask = visible.expand(-1, -1, -1, q.shape[3], -1).flatten(2, 3)
    return torch.nn.functional.scaled_dot_product_attention(q.flatten(2, 3), k, v, mask, scale=scale)


def _by_products(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, scale: float, own: torch.Tensor
) -> torch.Tensor:
    """The same from two oneDNN products, which in bfloat16 take half the time of PyTorch's kernel for the CPU.

    Their results are rounded to bfloat16, which ruins large scores such as Qwen2's. A softmax ignores a constant, so
    each query's score for its `own` key is taken off first, inside the product, where sums are still in float32.
    """
    hidden = torch.where(visible, q.new_zeros(()), -torch.inf)
    scores = (hidden - own[..., None]).view(-1, q.shape[2] * q.shape[3], k.shape[2])
    scores.baddbmm_(q.view(len(scores), -1, q.shape[4]), k.flatten(0, 1).mT, alpha=scale)
    return torch.softmax(scores, -1, out=scores) @ v.flatten(0, 1)


def _gather(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """A faster `rows[index]`."""
    return rows.index_select(0, index.flatten()).view(*index.shape, *rows.shape[1:])


def _attention(*args: Any, **kwargs: Any) -> Any:
    """Generation calls the same model in the ordinary way, without slabs."""
    return (tree_attention if "slab" in kwargs else sdpa_attention_forward)(*args, **kwargs)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
