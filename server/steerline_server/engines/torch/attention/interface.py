"""Our attention, as transformers' blocks see it, and what each of its back ends does.

A block hands its `attention_mask` on to the attention function untouched. So that argument carries an AttentionContext.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from transformers import AttentionInterface

from steerline_server.engines.planner.trees import Index

NAME = "steerline_tree"


@dataclass(frozen=True)
class Forest:
    """The rows that pass through one layer, as in a Plan."""

    end: Index
    parent: Index
    position: Index
    past: Index
    pasts: list[Index]


@dataclass(frozen=True)
class Chunk:
    """Rows that go through a block together."""

    count: int
    position: torch.Tensor
    layout: Any  # the back end's own
    attends: bool  # else they only lend their keys and values to later rows
    rotary: dict[Any, Any] = field(default_factory=dict)  # their rows of each rotary table


@dataclass(frozen=True)
class Layout:
    lending: list[Chunk]
    attending: list[Chunk]
    rows: int
    gathered: torch.Tensor | None = None  # the pool's cells that the back end wants in the KV buffer, after the rows


@dataclass(frozen=True, slots=True)
class Scoring:
    """How a query and a key make a weight."""

    scale: float
    cap: float | None = None  # a soft cap on the scores
    sinks: torch.Tensor | None = None  # [heads]: logits that take a share of the attention and add nothing


class AttentionBackend(Protocol):
    name: str

    def lay_out(self, forest: Forest, lending: Index, attending: Index) -> Layout: ...

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: "AttentionContext", scoring: Scoring
    ) -> torch.Tensor:
        """Puts k and v into the KV buffer, then attends if the chunk does. All four are [rows, heads, dim]."""
        ...


@dataclass(frozen=True, slots=True)
class AttentionContext:
    backend: AttentionBackend
    chunk: Chunk
    buffer: torch.Tensor  # [the layer's rows, 2, kv heads, dim]: their keys and values, filled chunk by chunk
    pool: torch.Tensor  # [cells, 2 * kv heads * dim]: this layer's part of the KV pool
    window: int | None


class KeysStored(Exception):
    """Leaves a block, for rows of which nothing more is needed."""


def _tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, rows, dim]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: AttentionContext,
    *,  # No **kwargs: an argument that we do not know must fail rather than be ignored.
    scaling: float,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    # None of these changes the result. The window is read from the model's own masks, when it is loaded.
    sliding_window: int | None = None,
    position_ids: object = None,
    use_cache: object = None,
    cache_position: object = None,
) -> tuple[torch.Tensor, None]:
    if dropout:
        raise TypeError("tree attention has no dropout")
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    out = attention_mask.backend.attend(q, k, v, attention_mask, Scoring(scaling, softcap, s_aux))
    if not attention_mask.chunk.attends:
        raise KeysStored
    return out[None], None


AttentionInterface.register(NAME, _tree_attention)
