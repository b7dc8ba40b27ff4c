"""Attention over a tree of rows, at a cost that follows each row's own history and not the size of the batch.

Rows are in depth-first order. So all that a run of consecutive rows (a tile) can see is the history of its first row,
and the tile itself. Tiles with histories of like length go through one batched call of PyTorch's attention.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from steerline_server.engines.torch.plan import Index

NAME = "steerline_tree"
_KEYS_PER_CALL = 1 << 15  # bounds the gathered keys and values


@dataclass(frozen=True)
class _Bucket:
    tiles: torch.Tensor  # [tiles]
    queries: torch.Tensor  # [tiles, size]: rows
    keys: torch.Tensor  # [tiles, keys]: rows
    key_ends: torch.Tensor  # [tiles, keys]: 0 for padding
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict, init=False)  # by sliding window


class Tiles:
    """The layout of attention for the rows of one layer, given each row's subtree end and position."""

    def __init__(self, end: Index, position: Index, device: torch.device) -> None:
        count, depth = len(end), position.mean()
        self.size = min(count, 32 if depth < 128 else 64 if depth < 512 else 256)
        firsts = np.arange(0, count, self.size)
        self.count = len(firsts)
        self.position = torch.from_numpy(position).to(device)
        # Row k is in the history of the tiles that start after it and before end[k].
        start = np.arange(count) // self.size + 1
        spans = np.maximum((end - 1) // self.size + 1 - start, 0)
        ancestor = np.repeat(np.arange(count), spans)
        tile = start[ancestor] + np.arange(len(ancestor)) - np.repeat(spans.cumsum() - spans, spans)
        history = position[firsts]
        keys = np.arange(history.max() + self.size) + (firsts - history)[:, None]
        keys[tile, position[ancestor]] = ancestor
        key_ends = np.append(end, 0)[np.minimum(keys, count)]
        keys = np.minimum(keys, count - 1)
        queries = np.minimum(firsts[:, None] + np.arange(self.size), count - 1)

        self.buckets = []
        length_class = np.ceil(2 * np.log2(history + self.size))
        for value in np.unique(length_class):
            alike = np.flatnonzero(length_class == value)
            width = history[alike].max() + self.size
            step = max(1, _KEYS_PER_CALL // width)
            for at in range(0, len(alike), step):
                chosen = alike[at : at + step]
                parts = (chosen, queries[chosen], keys[chosen, :width], key_ends[chosen, :width])
                self.buckets.append(_Bucket(*(torch.from_numpy(part).to(device) for part in parts)))

    def mask(self, bucket: _Bucket, window: int | None) -> torch.Tensor:
        if window not in bucket.masks:
            query, key = bucket.queries[:, :, None], bucket.keys[:, None, :]
            visible = (key <= query) & (query < bucket.key_ends[:, None, :])
            if window is not None:
                visible &= self.position[key] > self.position[query] - window
            bucket.masks[window] = visible[:, None]
        return bucket.masks[window]


def tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, rows, dim]
    key: torch.Tensor,  # [1, kv heads, rows, dim]
    value: torch.Tensor,
    attention_mask: None,
    *,  # No **kwargs: an argument that we do not know, such as a soft cap, must fail rather than be ignored.
    tiles: Tiles,
    scaling: float,
    dropout: float,
    sliding_window: int | None = None,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or dropout:
        raise TypeError("tree attention takes no mask and no dropout")
    q, k, v = (part[0].transpose(0, 1).contiguous() for part in (query, key, value))  # [rows, heads, dim]
    groups = q.shape[1] // k.shape[1]
    out = q.new_empty(tiles.count, tiles.size, k.shape[1], groups, q.shape[2])
    for bucket in tiles.buckets:
        # The query heads that share a key head are laid along the tile, so keys are never repeated.
        queries = _gather(q, bucket.queries).unflatten(1, (-1, groups)).flatten(2, 3)
        attended = torch.nn.functional.scaled_dot_product_attention(
            queries,
            _gather(k, bucket.keys),
            _gather(v, bucket.keys),
            attn_mask=tiles.mask(bucket, sliding_window).repeat(1, 1, groups, 1),
            scale=scaling,
        )
        out.index_copy_(0, bucket.tiles, attended.unflatten(2, (groups, -1)).permute(0, 3, 1, 2, 4))
    return out.view(1, -1, *q.shape[1:])[:, : len(q)], None


def _gather(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """[rows, heads, dim] at [tiles, n] -> [tiles, heads, n, dim]"""
    return rows.index_select(0, index.flatten()).view(*index.shape, *rows.shape[1:]).transpose(1, 2)


def _attention(*args: Any, **kwargs: Any) -> Any:
    """Generation calls the same model in the ordinary way, without tiles."""
    return (tree_attention if "tiles" in kwargs else sdpa_attention_forward)(*args, **kwargs)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
