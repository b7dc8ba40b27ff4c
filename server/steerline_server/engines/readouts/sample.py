"""The readout of one more token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data.sites import Site


class Shaping(NamedTuple):
    """What else a draw depends on, by vLLM's names and definitions."""

    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @property
    def penalises(self) -> bool:
        return self[1:] != (1, 0, 0)


@dataclass(frozen=True, slots=True)
class Sample:
    """The readout of one more token."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    seed: int | None = None
    logprobs: int | None = None  # how many of the top tokens to report; None for no logprobs at all
    probes: Sequence[tuple[Site, NDArray[np.float32]]] = ()  # a site and a unit direction for each monitor
    shaping: Shaping = Shaping()  # noqa: RUF009


@dataclass(frozen=True, slots=True)
class SampledToken:
    """A generated token, with what happened at the position that produced it."""

    id: int
    readings: Sequence[float]  # for each probe, after steering
    acted: Sequence[bool]  # for each edit of the case: it covers that position, and its gate was open
    logprob: float | None = None  # before temperature and truncation, as are those of `top_tokens`
    top_tokens: Sequence[tuple[int, float]] = ()
    finite: bool = True
