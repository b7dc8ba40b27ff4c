"""Attention over a forest of rows in PyTorch, on any device.

One mask of every row against every row would cost the square of the batch. So the attending rows are cut into *tiles*:
short runs of rows that have the same cached prefix. Rows are numbered depth first, so if a row of a tile sees a token
from before the tile, the tile's first row sees it too. A tile therefore needs only these keys: the tokens before its
first row (the cached prefix, and that row's ancestors), and the rows from its first to its last.

A key is named by its *entry* in the layer's KV buffer, which holds the layer's rows and then a copy of the pool's slots
that they attend to. Take seven rows after the slots 70 and 71, which are then the entries 7 and 8, and tiles of four:

    (70, 71) - 0 - 1 - 2 - 3 - 4          row          0  1  2  3  4  5  6
                   |                      position     2  3  4  5  6  4  5
                   5 - 6                  subtree_end  7  7  5  5  5  7  7

The tiles are the rows 0 to 3 and the rows 4 to 6. The second has these keys, and this mask:

                    prefix  ancestors    own rows
    entry            7  8   0  1  2  3   4  5  6
    position         0  1   2  3  4  5   6  4  5
    first_viewer     0  0   0  1  2  3   4  5  6
    viewers_end      7  7   7  7  5  5   5  7  7
    row 4 sees       x  x   x  x  x  x   x  .  .
    row 5 sees       x  x   x  x  .  .   .  x  .
    row 6 sees       x  x   x  x  .  .   .  x  x

The indices are made once for each chunk, with NumPy, in three phases:

1. `_cut_into_tiles` says which rows make each tile.
2. `_list_keys` lists each tile's keys, and the rows that see each key.
3. `_group_by_shape` finds tiles of like size, and `_make_bucket` pads each group to one shape, on the device.

In each layer, a bucket then takes one batched call of PyTorch's attention.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from steerline_server.engines.planner.indices import NO_ENTRY, Counts, Places, Positions, Rows, Slots
from steerline_server.engines.torch.attention.interface import (
    AttentionContext,
    Forest,
    LayerLayout,
    RowChunk,
    Scoring,
    cut_rows,
)
from steerline_server.engines.torch.copies import upload

_KEYS_PER_BUCKET = 1 << 15  # bounds the memory that a bucket's copies of its keys and values take
_KEY_STEP = 16  # a tile's keys are padded to a multiple of this, since CUDA wants aligned masks


class _Tiles(NamedTuple):
    """A chunk's tiles. Each array is [tiles]."""

    start: Places  # where the tile's queries start among the chunk's rows
    query_count: Counts
    # Its first and last row in the forest. KV-only rows may lie between them, which are keys and not queries.
    first_row: Rows
    last_row: Rows


class _Keys(NamedTuple):
    """Each tile's keys. Each array but `key_count` is [tiles, the most keys that a tile has]."""

    key_count: Counts  # [tiles]: how many keys the tile has, rounded up to a multiple of _KEY_STEP
    entry: Places  # in the KV buffer
    position: Positions
    # Row `q` sees the key if `first_viewer <= q < viewers_end`. No row sees the padding after a tile's last key.
    first_viewer: Rows
    viewers_end: Rows


class _TileGroup(NamedTuple):
    """The tiles that make one bucket, and the shape that each is padded to."""

    tiles: Places
    query_count: int
    key_count: int


class _HeadIndices(NamedTuple):
    """Where a bucket's vectors lie, once each head of each row counts as a vector of its own."""

    queries: torch.Tensor  # [tiles, kv heads, queries]: into the chunk's queries as [rows * kv heads, groups, dim]
    keys_and_values: torch.Tensor  # [2, tiles, kv heads, keys]: into the KV buffer as [entries * 2 * kv heads, dim]


@dataclass(frozen=True)
class _Bucket:
    """Tiles that are padded to one shape. Many layers may share it, so it keeps what its methods work out."""

    query_index: torch.Tensor  # [tiles, queries]: among the chunk's rows
    query_row: torch.Tensor  # [tiles, queries, 1]: in the forest
    query_position: torch.Tensor  # [tiles, queries, 1]
    key_entry: torch.Tensor  # [tiles, keys]: in the KV buffer
    key_position: torch.Tensor  # [tiles, 1, keys]
    first_viewer: torch.Tensor  # [tiles, 1, keys], as in _Keys
    viewers_end: torch.Tensor  # [tiles, 1, keys], as in _Keys
    _head_indices: dict[int, _HeadIndices] = field(default_factory=dict, init=False)  # by the number of kv heads
    _masks: dict[int | None, torch.Tensor] = field(default_factory=dict, init=False)  # by sliding window

    def head_indices(self, kv_heads: int) -> _HeadIndices:
        if kv_heads not in self._head_indices:
            # An entry of the KV buffer is `2 * kv_heads` vectors: its key's heads, and then its value's.
            within_entry = torch.arange(2 * kv_heads, device=self.key_entry.device).view(2, 1, kv_heads, 1)
            head = within_entry[0]  # [1, kv heads, 1], counting from 0
            self._head_indices[kv_heads] = _HeadIndices(
                # [tiles, 1, queries] and `head` give [tiles, kv heads, queries].
                queries=self.query_index[:, None] * kv_heads + head,
                # [tiles, 1, keys] and [2, 1, kv heads, 1] give [2, tiles, kv heads, keys].
                keys_and_values=self.key_entry[:, None] * 2 * kv_heads + within_entry,
            )
        return self._head_indices[kv_heads]

    def mask(self, window: int | None) -> torch.Tensor:
        """Returns whether each query sees each key, as [tiles, 1, queries, 1, keys]. The 1s are for heads."""
        if window not in self._masks:
            visible = (self.first_viewer <= self.query_row) & (self.query_row < self.viewers_end)
            if window is not None:
                visible &= self.key_position > self.query_position - window
            self._masks[window] = visible[:, None, :, None]
        return self._masks[window]


@dataclass(frozen=True)
class _TiledChunk(RowChunk):
    rows: torch.Tensor  # [count]: in the forest, and so also their entries in the KV buffer
    buckets: list[_Bucket]  # none for KV-only rows


class TiledAttention:
    """The AttentionBackend that needs nothing but PyTorch."""

    name = "torch-attention"

    def __init__(self, chunk_rows: int, device: torch.device) -> None:
        self._chunk_rows = chunk_rows
        self._device = device

    def lay_out(self, forest: Forest, kv_only: Rows, attending: Rows) -> LayerLayout:
        slots = _slots_attended_to(forest, attending)
        kv_only_chunks = []
        for rows in cut_rows(kv_only, self._chunk_rows):
            kv_only_chunks.append(self._chunk(forest, rows, attends=False, buckets=[]))
        attending_chunks = []
        for rows in cut_rows(attending, self._chunk_rows):
            tiles = _cut_into_tiles(forest, rows)
            keys = _list_keys(forest, tiles, slots)
            alike_tiles = _group_by_shape(tiles, keys)
            buckets = [_make_bucket(forest, rows, tiles, keys, alike, self._device) for alike in alike_tiles]
            attending_chunks.append(self._chunk(forest, rows, attends=True, buckets=buckets))
        gathered_slots = upload(slots, self._device) if len(slots) else None
        return LayerLayout(kv_only_chunks, attending_chunks, forest.row_count, gathered_slots)

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: AttentionContext, scoring: Scoring
    ) -> torch.Tensor:
        chunk = context.chunk
        assert isinstance(chunk, _TiledChunk)
        chunk_rows, kv_heads, dim = k.shape
        # The decoder has put the gathered slots in the buffer, and the KV-only and earlier chunks their own keys.
        context.buffer.index_copy_(0, chunk.rows, torch.stack([k, v], 1))

        # Each kv head serves `groups` query heads. These are kept together, so that no key is copied once for each.
        grouped_q = q.reshape(chunk_rows * kv_heads, -1, dim)  # [rows * kv heads, groups, dim]
        stored = context.buffer.view(-1, dim)  # [entries * 2 * kv heads, dim]
        output = torch.empty_like(grouped_q)  # a KV-only chunk has no buckets, and nobody looks at its output
        for bucket in chunk.buckets:
            indices = bucket.head_indices(kv_heads)
            queries = _gather(grouped_q, indices.queries)
            keys, values = _gather(stored, indices.keys_and_values)
            attended = _masked_attention(queries, keys, values, bucket.mask(context.window), scoring)
            # A tile is padded with repeats of its last query, which write the same output again.
            output.index_copy_(0, indices.queries.flatten(), attended.reshape(-1, *grouped_q.shape[1:]))
        return output.view(q.shape)

    def _chunk(self, forest: Forest, rows: Rows, attends: bool, buckets: list[_Bucket]) -> RowChunk:
        position = upload(forest.position[rows], self._device)
        return _TiledChunk(len(rows), position, attends, rows=upload(rows, self._device), buckets=buckets)


def _slots_attended_to(forest: Forest, attending: Rows) -> Slots:
    """Returns the pool's slots that are in the cached prefix of any attending row, ascending."""
    prefixes = [forest.prefixes[prefix] for prefix in np.unique(forest.prefix[attending]) if prefix != NO_ENTRY]
    if not prefixes:
        return np.zeros(0, np.int64)
    return np.unique(np.concatenate(prefixes))


def _tile_span(mean_position: float) -> int:
    """Returns how many of the forest's rows a tile may span.

    Each tile copies the keys of all the tokens before it, so long sequences want few tiles. But each query is also
    scored against all of its tile's rows, seen or not, so short sequences want small tiles.
    """
    if mean_position < 256:
        return 32
    if mean_position < 512:
        return 64
    return 256


def _cut_into_tiles(forest: Forest, rows: Rows) -> _Tiles:
    """Starts a tile wherever the chunk's rows pass a multiple of the span, or change their cached prefix."""
    span_number = rows // _tile_span(forest.position[rows].mean())
    prefix = forest.prefix[rows]
    starts_a_tile = np.ones(len(rows), bool)
    starts_a_tile[1:] = (span_number[1:] != span_number[:-1]) | (prefix[1:] != prefix[:-1])
    start = np.flatnonzero(starts_a_tile)
    stop = np.append(start[1:], len(rows))
    return _Tiles(start, query_count=stop - start, first_row=rows[start], last_row=rows[stop - 1])


def _list_keys(forest: Forest, tiles: _Tiles, gathered_slots: Slots) -> _Keys:
    """Lists each tile's keys: the tokens before its first row, each in the column of its position; then its rows."""
    tokens_before = forest.position[tiles.first_row]  # [tiles]
    own_row_count = tiles.last_row - tiles.first_row + 1  # [tiles]
    key_count = (tokens_before + own_row_count + _KEY_STEP - 1) // _KEY_STEP * _KEY_STEP
    columns = np.arange(key_count.max())

    # The tile's own rows count up from the column `tokens_before`. The earlier columns are overwritten below.
    entry = columns + (tiles.first_row - tokens_before)[:, None]  # [tiles, columns]
    is_padding = entry > tiles.last_row[:, None]
    entry = np.minimum(entry, tiles.last_row[:, None])  # padding repeats the last row, whose key is sure to be stored

    # Each earlier column is the position of an ancestor of the tile's first row, or of a token of its cached prefix.
    tile, ancestor = _ancestors(forest, tiles.first_row)
    entry[tile, forest.position[ancestor]] = ancestor

    tile_prefix = forest.prefix[tiles.first_row]
    for prefix in set(tile_prefix.tolist()) - {NO_ENTRY}:
        slots = forest.prefixes[prefix]
        prefix_entries = forest.row_count + gathered_slots.searchsorted(slots)  # the buffer has them after the rows
        entry[tile_prefix == prefix, : len(slots)] = prefix_entries

    # A row is seen by its own subtree. A token of the cached prefix is seen by every row of the tile.
    is_cached = entry >= forest.row_count
    row = np.where(is_cached, 0, entry)  # for a cached token, 0 is a valid index whose look-ups below are not used
    position = np.where(is_cached, columns, forest.position[row])
    first_viewer = np.where(is_cached, 0, row)
    viewers_end = np.where(is_cached, forest.row_count, forest.subtree_end[row])
    viewers_end[is_padding] = 0
    return _Keys(key_count, entry, position, first_viewer, viewers_end)


def _ancestors(forest: Forest, first_rows: Rows) -> tuple[Places, Rows]:
    """Returns each pair of a tile and an ancestor of its first row, as two arrays of the same length.

    Row `k` is an ancestor of the rows after it and before `subtree_end[k]`. The tiles' first rows ascend, so the tiles
    that start among those rows are consecutive. In the module's example, this gives the tiles [1, 1, 1, 1] and the
    ancestors [0, 1, 2, 3].
    """
    rows = np.arange(forest.row_count)
    first_tile = first_rows.searchsorted(rows, "right")  # [rows]: the first tile that starts after the row
    tiles_end = first_rows.searchsorted(forest.subtree_end)  # [rows]: the first that starts after its subtree
    tile_count = tiles_end - first_tile

    # Row `k` has the pairs from `first_pair[k]` on: one for each of its tiles, in order.
    ancestor = np.repeat(rows, tile_count)  # [pairs]
    first_pair = tile_count.cumsum() - tile_count  # [rows]
    nth_tile = np.arange(len(ancestor)) - first_pair[ancestor]  # [pairs]
    return first_tile[ancestor] + nth_tile, ancestor


def _group_by_shape(tiles: _Tiles, keys: _Keys) -> Iterator[_TileGroup]:
    """Yields the tiles of each bucket.

    Fewer buckets take fewer calls, and need more padding. In one bucket, the tiles' numbers of keys are within a factor
    of the square root of 2, and their numbers of queries within a factor of 4.
    """
    key_class = np.ceil(2 * np.log2(keys.key_count))  # the logarithm to the base sqrt(2), rounded up
    query_class = np.ceil(np.log2(tiles.query_count) / 2)  # and that to the base 4
    shape_class = key_class * (query_class.max() + 1) + query_class  # one number for each pair of classes
    for value in np.unique(shape_class):
        alike = np.flatnonzero(shape_class == value)
        query_count = tiles.query_count[alike].max()
        key_count = keys.key_count[alike].max()
        tiles_per_bucket = max(1, _KEYS_PER_BUCKET // key_count)
        for start in range(0, len(alike), tiles_per_bucket):
            yield _TileGroup(alike[start : start + tiles_per_bucket], query_count, key_count)


def _make_bucket(
    forest: Forest, rows: Rows, tiles: _Tiles, keys: _Keys, group: _TileGroup, device: torch.device
) -> _Bucket:
    """Pads the group's tiles to one shape, and copies their indices to the device. `rows` are the chunk's."""
    last_query = tiles.query_count[group.tiles, None] - 1  # [tiles, 1]
    within_tile = np.minimum(np.arange(group.query_count), last_query)  # [tiles, queries]: padding repeats the last
    index = tiles.start[group.tiles, None] + within_tile
    row = rows[index]

    # Arrays of one shape are stacked, so that they travel to the device in one copy.
    of_queries = np.stack([index, row, forest.position[row]])  # [3, tiles, queries]
    of_keys = np.stack(  # [4, tiles, keys]
        [
            table[group.tiles, : group.key_count]
            for table in (keys.entry, keys.position, keys.first_viewer, keys.viewers_end)
        ]
    )
    query_index, query_row, query_position = upload(of_queries, device)
    key_entry, key_position, first_viewer, viewers_end = upload(of_keys, device)
    return _Bucket(
        query_index=query_index,
        query_row=query_row[:, :, None],
        query_position=query_position[:, :, None],
        key_entry=key_entry,
        key_position=key_position[:, None],
        first_viewer=first_viewer[:, None],
        viewers_end=viewers_end[:, None],
    )


def _masked_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, scoring: Scoring
) -> torch.Tensor:
    """Returns the attention's output for a bucket, [tiles, kv heads, queries * groups, dim].

    q:        [tiles, kv heads, queries, groups, dim]
    k and v:  [tiles, kv heads, keys, dim]
    visible:  [tiles, 1, queries, 1, keys]
    """
    _, kv_heads, query_count, groups, _ = q.shape
    # To a kv head, each of the query heads that it serves is one more query, with its row's mask.
    q = q.flatten(2, 3)  # [tiles, kv heads, queries * groups, dim]
    mask = visible.expand(-1, -1, -1, groups, -1).flatten(2, 3)  # [tiles, 1, queries * groups, keys]
    if not scoring.cap and scoring.sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scoring.scale)

    # PyTorch's function knows neither a cap nor sinks, so the softmax is written out.
    scores = (q @ k.mT).float() * scoring.scale  # [tiles, kv heads, queries * groups, keys]
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores.masked_fill(~mask, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(kv_heads, groups).repeat(1, query_count)  # [kv heads, queries * groups]
        log_total = log_total.logaddexp(sinks[..., None])
    weights = (scores - log_total).exp()
    return weights.to(v.dtype) @ v


def _gather(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Returns `table[index]`, faster than that does."""
    return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])
