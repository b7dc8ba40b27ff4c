"""The interface between the service and an engine: checked work in, numbers out."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from steerline_data.positions import Positions


@dataclass(frozen=True, slots=True)
class Gate:
    """Lets an effect act on a token only where `sign*(h.direction) > sign*threshold`."""

    sign: float
    threshold: float
    direction_key: Hashable
    direction: NDArray[np.float32] = field(compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Effect:
    """What one steer does to a token at one layer: `h + (constant + per_norm*norm(h) + per_projection*(h.u))*u`."""

    layer: int
    constant: float
    per_norm: float
    per_projection: float
    keep_norm: bool
    direction_key: Hashable  # stands for `direction` in comparisons
    direction: NDArray[np.float32] = field(compare=False, repr=False)  # u, [hidden]
    gate: Gate | None = None


@dataclass(frozen=True, slots=True)
class Edit:
    effect: Effect
    positions: Positions
    steer: int = field(default=0, compare=False)  # which of the request's steers it comes from


# One way of steering a prompt: edits by ascending layer, and within a layer in the order given. Empty when unsteered.
Variant = tuple[Edit, ...]


@dataclass(frozen=True, slots=True)
class Read:
    layers: tuple[int, ...]
    positions: Sequence[int]  # in the context
    pooled: bool = False
    directions: NDArray[np.float32] | None = None  # [layers, vectors, hidden], to read projections in place of states


@dataclass(frozen=True, slots=True)
class Item:
    """One prompt under one or more variants. An item that reads states has exactly one."""

    context: tuple[int, ...]
    variants: Sequence[Variant]
    choices: tuple[tuple[int, ...], ...] = ()
    read: Read | None = None
    # With one-token choices, steered variants may skip the vocabulary: their logprobs are then off by a constant.
    logits_suffice: bool = False


@dataclass(slots=True)
class Output:
    logprobs: NDArray[np.float64] | None = None  # [variants, choices]
    likeliest: int | None = None  # the token that the model would put after the context, in the first variant
    states: NDArray[np.float32] | None = None  # [positions (1 when pooled), layers, hidden or vectors]

    def finite(self) -> bool:
        return all(part is None or np.isfinite(part).all() for part in (self.logprobs, self.states))


@dataclass(frozen=True)
class Generation:
    """A prompt to continue. It ends after `max_tokens` tokens, or with one of `stop_tokens`."""

    context: tuple[int, ...]
    variant: Variant
    probes: Sequence[tuple[int, NDArray[np.float32]]]  # a layer and a unit direction for each reading
    max_tokens: int
    stop_tokens: frozenset[int]
    temperature: float  # 0 is greedy
    top_p: float
    top_k: int  # 0 is off
    seed: int | None
    logprobs: int | None  # how many of the likeliest tokens to report; None for no logprobs at all


@dataclass(frozen=True, slots=True)
class Token:
    """A generated token, with what happened at the position that produced it."""

    id: int
    readings: Sequence[float]  # for each probe, after steering
    acted: Sequence[bool]  # for each edit of the variant: it covers that position, and its gate was open
    logprob: float | None = None  # before temperature and truncation, as are `likeliest`'s
    likeliest: Sequence[tuple[int, float]] = ()
    finite: bool = True


@dataclass(frozen=True)
class ModelInfo:
    model: str
    revision: str
    layers: int
    hidden: int
    vocabulary: int
    max_tokens: int
    dtype: str
    engine: str
    path: str
    device: str


class OutOfMemory(Exception):
    """The device cannot hold this batch. A smaller one may fit."""


class Engine(Protocol):
    info: ModelInfo
    batch_tokens: int  # the budget that suits the device

    def run(self, items: Sequence[Item], pause: Callable[[], None]) -> tuple[list[Output], float]:
        """Gives each item's output, and the work done in passes of one token through all layers.

        Calls `pause` wherever another `run` may safely start and finish.
        """
        ...


class Decoder(Protocol):
    """Generation for an engine that has no loop of its own."""

    def start(self, generation: Generation) -> Any:
        """A stream to pass to `step`. Does no work, so any thread may call it."""
        ...

    def step(self, streams: Sequence[Any]) -> list[Token | Exception | None]:
        """Advances the streams, and forgets all others."""
        ...
