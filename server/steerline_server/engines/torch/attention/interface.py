"""Our attention function, as transformers' blocks call it, and what a back end must do for it.

A batch is a forest of rows, each one token under one steering. A row attends to its *history*: the cached prefix of
its tree, whose keys and values are in the KV pool, and then its ancestors and itself, whose keys and values the layer
writes to its *KV buffer*. A layer takes two kinds of rows. An *attending row* goes through the whole block. A *KV-only
row* leaves the block once its key and value are in the buffer, since nothing needs its output.

A back end (`tiled.py`, `in_triton.py` or `kernels/attention.py`) works in two steps. Before the model starts, `lay_out`
cuts a layer's rows into chunks and makes their indices. Inside the block, `attend` takes one chunk's queries, keys and
values.

A block hands its `attention_mask` on to the attention function untouched. So we pass an AttentionContext in that
argument, and the block's own code needs no change.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from transformers import AttentionInterface

from steerline_server.engines.planner.indices import Counts, Entries, Positions, Rows, Slots

NAME = "steerline_tree"  # of our attention function, among those that transformers knows
NO_WINDOW = 1 << 30  # a sliding window that is longer than any sequence, and fits an int32


@dataclass(frozen=True)
class Forest:
    """The rows that pass through one layer, numbered from 0, depth first. Each array but `prefixes` is [rows].

    Row `q` attends to row `k` exactly when `k <= q < subtree_end[k]`, and any sliding window reaches that far. For
    example, with a tree that follows the pool's slots 70 and 71, and one that follows nothing:

        (70, 71) - 0 - 1 - 2      row            0     1     2     3     4     5
                   |              subtree_end    4     3     3     4     6     6
                   3              parent         -     0     1     0     -     4
        4 - 5                     position       2     3     4     3     0     1
                                  prefix         0     0     0     0     -     -      prefixes = [[70, 71]]
    """

    subtree_end: Rows  # the first row after the row's descendants
    parent: Rows  # NO_ROW for a root
    position: Positions  # of the row's token in its sequence, which is also how many tokens come before it
    prefix: Entries  # the row's entry in `prefixes`, or NO_ENTRY. The rows of one prefix are consecutive.
    prefixes: list[Slots]  # each cached prefix's slots in the pool, by position

    @property
    def row_count(self) -> int:
        return len(self.subtree_end)

    def prefix_lengths(self, rows: Rows) -> Counts:
        """Returns how many tokens the cached prefix of each of these rows has."""
        lengths = np.array([*map(len, self.prefixes), 0])  # the 0 is what NO_ENTRY, which is -1, looks up
        return lengths[self.prefix[rows]]


@dataclass(frozen=True)
class RowChunk:
    """Rows that go through a block together. Each back end adds its own indices in a subclass."""

    count: int
    position: torch.Tensor  # [count]
    attends: bool  # False for KV-only rows
    # The rotary embedding's cosines and sines at these positions. The first layer to run the chunk looks them up, for
    # the later ones. A model may have one table for its sliding layers and one for the others, so the key is the type
    # of layer or, for FusedAttention, which keeps them in a form of its own, the table itself.
    rotary: dict[Hashable, tuple[torch.Tensor, ...]] = field(default_factory=dict, init=False)


@dataclass(frozen=True)
class LayerLayout:
    """One layer's rows, in chunks. The KV-only chunks run first, so that the attending rows find their keys."""

    kv_only: list[RowChunk]
    attending: list[RowChunk]
    row_count: int  # of both kinds


@dataclass(frozen=True, slots=True)
class Scoring:
    """How a query and its keys give weights: `softmax(cap * tanh(scale * q.k / cap))`, or `softmax(scale * q.k)`."""

    scale: float
    cap: float | None = None
    # [query heads]: one more logit in each head's softmax, which takes a share of the attention and has no value
    sinks: torch.Tensor | None = None


class Attention(Protocol):
    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: "AttentionContext", scoring: Scoring
    ) -> torch.Tensor:
        """Writes the chunk's keys and values to the KV buffer, and returns its attention's output.

        `q` and the output are [rows, query heads, dim], and `k` and `v` are [rows, kv heads, dim]. For a chunk of
        KV-only rows the output is not filled in.
        """
        ...


class AttentionBackend(Attention, Protocol):
    name: str

    def lay_out(self, forest: Forest, kv_only: Rows, attending: Rows) -> LayerLayout:
        """Cuts the forest's KV-only rows and its attending rows, both ascending, into chunks."""
        ...


@dataclass(frozen=True, slots=True)
class AttentionContext:
    """All that one call of one block's attention needs, besides its queries, keys and values."""

    backend: Attention
    chunk: RowChunk
    # The KV buffer, [the layer's rows, 2, kv heads, dim]: each row's key, and then its value.
    buffer: torch.Tensor
    pool: torch.Tensor  # [slots, 2 * kv heads * dim]: this layer's part of the KV pool
    window: int | None  # in a layer with a sliding window, how many tokens a row sees, itself included
    # Where attention's weights are read, the block calls this once the chunk has attended, with this context and the
    # chunk's queries as they were multiplied, [rows, query heads, dim].
    read_queries: Callable[[torch.Tensor, "AttentionContext", Scoring], None] | None = None

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        """Has the back end attend, and then shows the queries to any reader."""
        output = self.backend.attend(q, k, v, self, scoring)
        if self.read_queries:
            self.read_queries(q, self, scoring)
        return output

    def store(self, rows: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
        """Writes these rows' keys and values to the KV buffer. `k` and `v` are [rows, kv heads, dim]."""
        self.buffer.index_copy_(0, rows, torch.stack([k, v], 1))


class KeysStored(Exception):
    """Raised to leave a block as soon as a chunk of KV-only rows has stored its keys and values."""


def cut_rows(rows: Rows, size: int) -> list[Rows]:
    """Returns the rows in runs of `size`, of which the last may be shorter."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, query heads, rows, dim]
    key: torch.Tensor,  # [1, kv heads, rows, dim]
    value: torch.Tensor,  # [1, kv heads, rows, dim or fewer]
    attention_mask: AttentionContext,
    *,  # There is no **kwargs: an argument that we do not know must fail rather than be ignored.
    scaling: float,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,  # transformers' name for the sinks
    # Blocks also pass these, and they are ignored. The context has the window, which is read from the model's own
    # masks when it is loaded.
    sliding_window: int | None = None,
    position_ids: object = None,
    use_cache: object = None,
    cache_position: object = None,
) -> tuple[torch.Tensor, None]:
    """Returns the output, [1, rows, query heads, the values' dim], and None where transformers has the weights."""
    if dropout:
        raise TypeError("tree attention has no dropout")
    context = attention_mask
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # each [rows, heads, dim]
    value_dim = v.shape[2]
    if value_dim < k.shape[2]:  # as in DeepSeek. The buffer and the pool have one width for both, so zeros fill it.
        v = torch.nn.functional.pad(v, (0, k.shape[2] - value_dim))
    output = context.attend(q, k, v, Scoring(scale=scaling, cap=softcap, sinks=s_aux))
    if not context.chunk.attends:
        raise KeysStored
    return output[None, :, :, :value_dim], None


AttentionInterface.register(NAME, _tree_attention)
