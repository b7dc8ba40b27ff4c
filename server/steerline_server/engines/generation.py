"""A generation: how it samples, what it gives, and what an engine keeps of it between steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from steerline_data.sae import Sae
from steerline_data.sites import Site
from steerline_server.engines.edits.coverage import Coverage, cover
from steerline_server.engines.edits.edit import Case, CaseList
from steerline_server.engines.readouts.base import Result
from steerline_server.engines.tokens import Ids

_GROWTH = 32  # tokens that a generation reserves room for at a time
# About how much memory an unread token takes: in itself, and for each of its readings, edits and top tokens.
_TOKEN_BYTES = 256
_READING_BYTES = 32
_EDIT_BYTES = 8
_TOP_TOKEN_BYTES = 128


@dataclass(frozen=True)
class Penalties:
    """The sampling penalties, by vLLM's definitions. The defaults change nothing."""

    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0


NO_PENALTIES = Penalties()


class MonitorDirection(NamedTuple):
    """A monitor reads the dot product of the state at `site` with `direction`, which has length 1."""

    site: Site  # a whole one: a monitor of some heads has zeros for the others
    direction: NDArray[np.float32]


class MonitorFeature(NamedTuple):
    """A monitor reads the activation of one of an SAE's features. It needs the engine's readout "features"."""

    sae: Sae
    feature: int

    @property
    def site(self) -> Site:
        return self.sae.layer_site


Monitored = MonitorDirection | MonitorFeature


@dataclass(frozen=True, slots=True)
class Sample:
    """How each token is drawn, and what is reported with it."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    penalties: Penalties = NO_PENALTIES
    seed: int | None = None
    logprobs: int | None = None  # how many of the top tokens to report; None for no logprobs at all
    monitors: Sequence[Monitored] = ()


@dataclass(frozen=True, slots=True)
class SampledToken(Result):
    """A generated token, with what happened at the position that produced it."""

    id: int
    readings: Sequence[float]  # for each monitor, after steering
    acted: Sequence[bool]  # for each edit of the case: whether it covers that position, and its gate was open
    logprob: float | None = None  # before temperature and truncation, as are those of `top_tokens`
    top_tokens: Sequence[tuple[int, float]] = ()  # each id with its logprob
    finite: bool = True

    def is_finite(self) -> bool:
        return self.finite

    @property
    def message_bytes(self) -> int:
        return _token_bytes(len(self.readings), len(self.acted), len(self.top_tokens))


@dataclass(frozen=True)
class Generation:
    """A prompt to continue. It ends after `max_tokens` tokens, or with one of `stop_tokens`."""

    prompt: Ids
    case: Case
    sample: Sample
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()

    @property
    def longest(self) -> int:
        """The most tokens that can come to have keys and values. The last one sampled never does."""
        return len(self.prompt) + self.max_tokens - 1

    @property
    def token_bytes(self) -> int:
        """About how much memory each of its tokens takes until it is read."""
        return _token_bytes(len(self.sample.monitors), len(self.case), self.sample.logprobs or 0)

    @cached_property
    def cases(self) -> CaseList:
        """Its one case, as the items of all its steps have it."""
        return CaseList([self.case])

    @cached_property
    def coverage(self) -> Coverage:
        """Which of its edits act on which of its tokens."""
        return cover(self.case, len(self.prompt))

    @cached_property
    def watched_sites(self) -> tuple[Site, ...]:
        """The sites of its monitors, and of its edits that have a gate."""
        monitored = {monitor.site for monitor in self.sample.monitors}
        gated = {edit.site.whole for edit in self.case if edit.gate}
        return tuple(sorted(monitored | gated))

    def tokens_to_reserve(self, known: int) -> int:
        """Says how many tokens to have room for, when so many are known: enough for the next few steps."""
        return min(known + _GROWTH, self.longest)


class Stream(Protocol):
    """What an engine keeps of a generation from one step to the next. Only the engine's thread uses it.

    Each method takes all of the generation's tokens so far: its prompt, and what it has sampled.
    """

    generation: Generation

    def admit(self, tokens: Ids) -> bool:
        """Reserves room for the keys and values of these tokens and of the next few, and says whether there was any."""
        ...

    def grow(self, tokens: Ids) -> bool:
        """Says whether an admitted stream has room for these tokens, after reserving more if they have outgrown it."""
        ...

    def ready(self, tokens: Ids) -> int:
        """Counts the tokens that need no prefill. The last one is never among them: it runs to give the next token."""
        ...

    def release(self) -> None:
        """Gives up its room. It may be admitted again, and goes on where it was."""
        ...


def _token_bytes(readings: int, edits: int, top_tokens: int) -> int:
    return _TOKEN_BYTES + _READING_BYTES * readings + _EDIT_BYTES * edits + _TOP_TOKEN_BYTES * top_tokens
