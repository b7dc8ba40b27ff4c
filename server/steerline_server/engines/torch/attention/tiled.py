"""Attention over a forest of rows in PyTorch, on any device.

One mask of every row against every row would cost the square of the batch. So the attending rows are cut into *tiles*:
short runs of rows that have the same cached prefix. Rows are numbered depth first, so if a row of a tile sees a token
from before the tile, the tile's first row sees it too. A tile therefore needs only these keys: the tokens before its
first row (the cached prefix, and that row's ancestors), and the rows from its first to its last.

Each tile copies those keys: its prefix from the pool, and its rows from the layer's KV buffer. Take seven rows after
the slots 70 and 71, and tiles of four:

    (70, 71) - 0 - 1 - 2 - 3 - 4          row          0  1  2  3  4  5  6
                   |                      position     2  3  4  5  6  4  5
                   5 - 6                  subtree_end  7  7  5  5  5  7  7

The tiles are the rows 0 to 3 and the rows 4 to 6. The second has these keys, and this mask:

                    prefix  ancestors    own rows
    prefix_slot     70 71
    key_row                 0  1  2  3   4  5  6
    key_position            2  3  4  5   6  4  5
    viewers_end             7  7  5  5   5  7  7
    row 4 sees       x  x   x  x  x  x   x  .  .
    row 5 sees       x  x   x  x  .  .   .  x  .
    row 6 sees       x  x   x  x  .  .   .  x  x

The indices are made once for each chunk, with NumPy, in three phases:

1. `_cut_into_tiles` says which rows make each tile.
2. `_list_keys` lists the rows that are each tile's keys, and the rows that see each.
3. `_group_by_shape` finds tiles of like size, and `_make_bucket` pads each group to one shape, on the device.

In each layer, a bucket then takes one batched call of PyTorch's attention. A long run of rows without a branch needs
neither tiles nor masks, and goes to `chains.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from steerline_server.engines.planner.distinct import distinct
from steerline_server.engines.planner.indices import Counts, Places, Rows
from steerline_server.engines.torch.attention.chains import Chain, attend_along, find_chains
from steerline_server.engines.torch.attention.dense import copied_keys_and_values, gather, masked_attention
from steerline_server.engines.torch.attention.interface import (
    NO_WINDOW,
    AttentionContext,
    Forest,
    LayerLayout,
    RowChunk,
    Scoring,
    cut_rows,
)
from steerline_server.engines.torch.copies import upload

Count = TypeVar("Count", int, Counts)

_KEYS_PER_BUCKET = 1 << 15  # bounds the memory that a bucket's copies of its keys and values take
_KEY_STEP = 16  # a tile's keys are padded to a multiple of this, since CUDA wants aligned masks


class _Tiles(NamedTuple):
    """A chunk's tiles. Each array is [tiles]."""

    start: Places  # where the tile's queries start among the chunk's rows
    query_count: Counts
    # Its first and last row in the forest. KV-only rows may lie between them, which are keys and not queries.
    first_row: Rows
    last_row: Rows
    prefix_length: Counts


class _Keys(NamedTuple):
    """The rows that are each tile's keys. Each array but `key_count` is [tiles, the most that a tile has]."""

    key_count: Counts  # [tiles]
    row: Rows
    viewers_end: Rows  # row `q` sees the key if `row <= q < viewers_end`. None sees the padding after a tile's last.


class _TileGroup(NamedTuple):
    """The tiles that make one bucket, and the shape that each is padded to."""

    tiles: Places
    query_count: int
    prefix_length: int
    key_count: int  # of those that are rows


@dataclass(frozen=True)
class _Bucket:
    """Tiles that are padded to one shape. Many layers may share it, so it keeps its masks."""

    query_index: torch.Tensor  # [tiles, queries]: among the chunk's rows
    query_row: torch.Tensor  # [tiles, queries, 1]: in the forest
    query_position: torch.Tensor  # [tiles, queries, 1]
    prefix_slot: torch.Tensor  # [tiles, the longest prefix]
    prefix_length: torch.Tensor  # [tiles, 1, 1]
    key_row: torch.Tensor  # [tiles, keys]
    key_position: torch.Tensor  # [tiles, 1, keys]
    viewers_end: torch.Tensor  # [tiles, 1, keys], as in _Keys
    _masks: dict[int | None, torch.Tensor] = field(default_factory=dict, init=False)  # by sliding window

    def mask(self, window: int | None) -> torch.Tensor:
        """Returns whether each query sees each key, as [tiles, queries, the longest prefix + keys]."""
        if window not in self._masks:
            horizon = self.query_position - (window or NO_WINDOW)  # the last position that a query does not see
            prefix_position = torch.arange(self.prefix_slot.shape[1], device=horizon.device)
            sees_slot = (prefix_position < self.prefix_length) & (prefix_position > horizon)
            is_in_subtree = (self.key_row[:, None] <= self.query_row) & (self.query_row < self.viewers_end)
            sees_row = is_in_subtree & (self.key_position > horizon)
            self._masks[window] = torch.cat([sees_slot, sees_row], 2)
        return self._masks[window]


@dataclass(frozen=True)
class _TiledChunk(RowChunk):
    """A chunk of KV-only rows has neither buckets nor chains."""

    rows: torch.Tensor  # [count]: in the forest, and so also their entries in the KV buffer
    buckets: list[_Bucket]
    chains: list[Chain]


class TiledAttention:
    """The AttentionBackend that needs nothing but PyTorch."""

    name = "torch-attention"

    def __init__(self, chunk_rows: int, device: torch.device) -> None:
        self._chunk_rows = chunk_rows
        self._device = device

    def lay_out(self, forest: Forest, kv_only: Rows, attending: Rows) -> LayerLayout:
        return LayerLayout(
            kv_only=[self._chunk(forest, rows, attends=False) for rows in cut_rows(kv_only, self._chunk_rows)],
            attending=[self._chunk(forest, rows, attends=True) for rows in cut_rows(attending, self._chunk_rows)],
            row_count=forest.row_count,
        )

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: AttentionContext, scoring: Scoring
    ) -> torch.Tensor:
        chunk = context.chunk
        assert isinstance(chunk, _TiledChunk)
        context.store(chunk.rows, k, v)  # beside those of the chunks before it
        output = q.new_empty(q.shape)  # of a KV-only chunk, nobody looks at it
        for bucket in chunk.buckets:
            keys, values = copied_keys_and_values(context, bucket.prefix_slot, bucket.key_row)
            queries = gather(q, bucket.query_index)
            attended = masked_attention(queries, keys, values, bucket.mask(context.window), scoring)
            # A tile is padded with repeats of its last query, which write the same output again.
            output.index_copy_(0, bucket.query_index.flatten(), attended.flatten(0, 1))
        for chain in chunk.chains:
            output[chain.places] = attend_along(chain, q[chain.places], context, scoring)
        return output

    def _chunk(self, forest: Forest, rows: Rows, attends: bool) -> RowChunk:
        chains = []
        buckets = []
        if attends:
            chains = find_chains(forest, rows, self._device)
            is_tiled = np.ones(len(rows), bool)
            for chain in chains:
                is_tiled[chain.places] = False
            if is_tiled.any():
                tiles = _cut_into_tiles(forest, rows, np.flatnonzero(is_tiled))
                keys = _list_keys(forest, tiles)
                groups = _group_by_shape(tiles, keys)
                buckets = [_make_bucket(forest, rows, tiles, keys, group, self._device) for group in groups]
        position, rows_on_device = upload(np.stack([forest.position[rows], rows]), self._device)
        return _TiledChunk(len(rows), position, attends, rows_on_device, buckets, chains)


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


def _cut_into_tiles(forest: Forest, chunk_rows: Rows, places: Places) -> _Tiles:
    """Cuts the rows at these places of the chunk, wherever they pass a multiple of the span or change their prefix.

    A chain is at least a span long, so no tile reaches across one.
    """
    rows = chunk_rows[places]
    span_number = rows // _tile_span(forest.position[rows].mean())
    prefix = forest.prefix[rows]
    starts_a_tile = np.ones(len(rows), bool)
    starts_a_tile[1:] = (span_number[1:] != span_number[:-1]) | (prefix[1:] != prefix[:-1])
    start = np.flatnonzero(starts_a_tile)
    stop = np.append(start[1:], len(rows))
    prefix_length = forest.prefix_lengths(rows[start])
    return _Tiles(places[start], stop - start, rows[start], rows[stop - 1], prefix_length)


def _list_keys(forest: Forest, tiles: _Tiles) -> _Keys:
    """Lists the ancestors of each tile's first row, from the root down, and then the tile's own rows."""
    ancestor_count = forest.position[tiles.first_row] - tiles.prefix_length  # [tiles]
    key_count = ancestor_count + tiles.last_row - tiles.first_row + 1
    columns = np.arange(_rounded_up(key_count.max()))

    # The tile's own rows count up from the column `ancestor_count`. The earlier columns are overwritten below.
    row = columns + (tiles.first_row - ancestor_count)[:, None]  # [tiles, columns]
    is_padding = row > tiles.last_row[:, None]
    row = np.minimum(row, tiles.last_row[:, None])  # padding repeats the last row, whose key is sure to be stored
    tile, ancestor = _ancestors(forest, tiles.first_row)
    row[tile, forest.position[ancestor] - tiles.prefix_length[tile]] = ancestor
    return _Keys(key_count, row, viewers_end=np.where(is_padding, 0, forest.subtree_end[row]))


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

    Fewer buckets take fewer calls, and need more padding. In one bucket, the tiles' prefixes are within a factor of the
    square root of 2, and so are their other keys. Their numbers of queries are within a factor of 4.
    """
    classes = [
        np.ceil(2 * np.log2(_rounded_up(tiles.prefix_length) + 1)),  # the logarithm to the base sqrt(2), rounded up
        np.ceil(2 * np.log2(_rounded_up(keys.key_count))),
        np.ceil(np.log2(tiles.query_count) / 2),  # and that to the base 4
    ]
    shape_class = distinct(*(of_tiles.astype(np.int64) for of_tiles in classes)).group
    for value in range(shape_class.max() + 1):
        alike = np.flatnonzero(shape_class == value)
        query_count = tiles.query_count[alike].max()
        prefix_length = _rounded_up(tiles.prefix_length[alike].max())
        key_count = _rounded_up(keys.key_count[alike].max())
        tiles_per_bucket = max(1, _KEYS_PER_BUCKET // (prefix_length + key_count))
        for start in range(0, len(alike), tiles_per_bucket):
            yield _TileGroup(alike[start : start + tiles_per_bucket], query_count, prefix_length, key_count)


def _rounded_up(count: Count) -> Count:
    return (count + _KEY_STEP - 1) // _KEY_STEP * _KEY_STEP


def _make_bucket(
    forest: Forest, rows: Rows, tiles: _Tiles, keys: _Keys, group: _TileGroup, device: torch.device
) -> _Bucket:
    """Pads the group's tiles to one shape, and copies their indices to the device. `rows` are the chunk's."""
    last_query = tiles.query_count[group.tiles, None] - 1  # [tiles, 1]
    within_tile = np.minimum(np.arange(group.query_count), last_query)  # [tiles, queries]: padding repeats the last
    index = tiles.start[group.tiles, None] + within_tile
    row = rows[index]

    prefix_slot = np.empty((len(group.tiles), group.prefix_length), np.int32)
    if group.prefix_length:  # then each of its tiles has a prefix
        for slots_of_tile, prefix in zip(prefix_slot, forest.prefix[row[:, 0]].tolist(), strict=True):
            slots = forest.prefixes[prefix]
            slots_of_tile[: len(slots)] = slots
            slots_of_tile[len(slots) :] = slots[0]  # padding is masked, but must be a slot that holds finite numbers

    # Arrays of one shape are stacked, so that they travel to the device in one copy.
    of_queries = np.stack([index, row, forest.position[row]])  # [3, tiles, queries]
    key_rows = keys.row[group.tiles, : group.key_count]
    of_keys = np.stack([key_rows, forest.position[key_rows], keys.viewers_end[group.tiles, : group.key_count]])
    query_index, query_row, query_position = upload(of_queries, device)
    key_row, key_position, viewers_end = upload(of_keys, device)
    return _Bucket(
        query_index=query_index,
        query_row=query_row[:, :, None],
        query_position=query_position[:, :, None],
        prefix_slot=upload(prefix_slot, device),
        prefix_length=upload(tiles.prefix_length[group.tiles, None, None], device),
        key_row=key_row,
        key_position=key_position[:, None],
        viewers_end=viewers_end[:, None],
    )
