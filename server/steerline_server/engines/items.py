"""The work that an engine is given, and what it gives back. An experiment is prompts x cases x readouts."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from steerline_data.positions import Positions
from steerline_data.sae import Sae
from steerline_data.sites import Site
from steerline_server.engines.edits.operators import Gate, Operator

Ids = tuple[int, ...]
_GROWTH = 32  # tokens that a generation reserves room for at a time


@dataclass(frozen=True, slots=True)
class Edit:
    """One steer at one site, which has at most one head."""

    site: Site
    positions: Positions
    operator: Operator
    gate: Gate | None = None
    keep_norm: bool = False
    steer: int = field(default=0, compare=False)  # which of the request's steers it comes from
    # All that decides what it does to a token that it covers. Rows and cached keys are shared on this alone.
    effect: Hashable = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        effect = self.site, self.operator.key, self.gate and self.gate.key, self.keep_norm
        object.__setattr__(self, "effect", effect)


# One way of steering a prompt: edits in the order of their sites, and at one site in the order given.
Case = tuple[Edit, ...]


class CaseList(tuple[Case, ...]):
    """Items that have the same cases share one, so that what follows from them is worked out once."""

    @cached_property
    def positions(self) -> tuple[Positions, ...]:
        """Each that an edit has, once."""
        return tuple(dict.fromkeys(edit.positions for case in self for edit in case))

    @cached_property
    def own_edits(self) -> NDArray[np.int64]:
        """The case, entry in `positions` and fork layer of each edit. Those of the first case count only for it."""
        background, entry = {id(edit) for edit in self[0]}, {one: at for at, one in enumerate(self.positions)}
        own = ((at, edit) for at, case in enumerate(self) for edit in case if not at or id(edit) not in background)
        table = [(at, entry[edit.positions], edit.site.fork_layer) for at, edit in own]
        return np.array(table, np.int64).reshape(-1, 3).T

    def part(self, run: slice, with_first: bool) -> "CaseList":
        if (key := (run.start, run.stop, with_first)) not in self._parts:
            self._parts[key] = CaseList((*self[:with_first], *self[run]))
        return self._parts[key]

    @cached_property
    def _parts(self) -> dict[Hashable, "CaseList"]:
        return {}


@dataclass(frozen=True, slots=True)
class Choices:
    """The readout of each choice's logprob after the prompt."""

    tokens: tuple[Ids, ...]
    # With one-token choices, cases may skip the vocabulary: their logprobs are then off by a constant.
    logits_suffice: bool = False
    baseline: bool = True  # the item's first case is one, and never skips it
    kl: bool = False  # reads each case's KL from the first, for the token after the prompt


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The readout of the logprobs of the item's own tokens, and whether each is the top one."""

    positions: Sequence[int]  # ascending, and from 1
    kl: bool = False  # reads each case's KL from the first, for each of them
    top: int = 0  # and so many of the top tokens, with their logprobs


@dataclass(frozen=True, slots=True)
class States:
    """The readout of hidden states, after their site's edits."""

    sites: tuple[Site, ...]
    positions: Sequence[int]  # ascending, in the prompt
    pooled: bool = False
    directions: NDArray[np.float32] | None = None  # [sites, vectors, width], to read projections in place of states
    lens: int = 0  # or so many of the top tokens
    sae: Sae | None = None  # or its features, and then the squared error and the squared deviation of the state


@dataclass(frozen=True, slots=True)
class Promoted:
    """The readout of the tokens that directions of the residual stream promote. Its item has no tokens."""

    directions: NDArray[np.float32]  # [directions, hidden]
    count: int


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

    def tokens_to_reserve(self, known: int) -> int:
        """How many tokens to have room for, when so many are known: enough for the next few steps."""
        return min(known + _GROWTH, self.longest)


class Stream(Protocol):
    """What an engine keeps of a generation from one step to the next. Only the engine's thread uses it."""

    generation: Generation

    def admit(self, tokens: Ids) -> bool:
        """Reserves room for the keys and values of these tokens and of the next few, if there is room now."""
        ...

    def grow(self, tokens: Ids) -> bool:
        """Says whether an admitted stream has room for these tokens, after reserving more if they have outgrown it."""
        ...

    def ready(self, tokens: Ids) -> int:
        """How many of the tokens need no prefill. The last one is never among them: it runs when it is sampled."""
        ...

    def release(self) -> None:
        """Gives up its room. It may be admitted again, and goes on where it was."""
        ...


@dataclass(frozen=True, slots=True)
class Item:
    """Tokens, under one or more cases, with their readouts. Only the logprobs take several cases.

    With a stream, it is a step of that generation: a sample or else, with no readout, a part of the prefill.
    Running an item again gives the same output, so a batch that fails can be run again in parts.
    """

    tokens: Ids
    cases: CaseList
    choices: Choices | None = None
    states: States | None = None
    sample: Sample | None = None
    stream: Stream | None = None
    tokens_scored: TokenLogprobs | None = None  # in place of choices
    promoted: Promoted | None = None

    @property
    def prompt_length(self) -> int:
        """What the edits' positions count in."""
        return len(self.stream.generation.prompt if self.stream else self.tokens)

    @property
    def endings(self) -> tuple[Ids, ...]:
        return self.choices.tokens if self.choices else ()

    @property
    def predicted(self) -> list[int]:
        """The tokens whose logprobs are read: its own, or each choice's in turn."""
        if self.tokens_scored:
            return [self.tokens[at] for at in self.tokens_scored.positions]
        return [token for choice in self.endings for token in choice]

    @property
    def read_positions(self) -> Sequence[int]:
        """Those of its tokens whose states are read, or else go to the head; ascending."""
        if self.states:
            return self.states.positions
        return [at - 1 for at in self.tokens_scored.positions] if self.tokens_scored else [len(self.tokens) - 1]

    @property
    def reads_kl(self) -> bool:
        return any(readout and readout.kl for readout in (self.choices, self.tokens_scored))

    @property
    def case_bytes(self) -> int:
        """Of each case's part of the output."""
        if scored := self.tokens_scored:
            return (17 + 16 * scored.top) * len(scored.positions)
        return 8 * (len(self.endings) + self.reads_kl)

    def with_cases(self, run: slice) -> "Item":
        """For a run of its cases. A later run that reads the KL has the first case too, before its own."""
        if run.start and self.reads_kl:
            return replace(self, cases=self.cases.part(run, with_first=True))
        choices = replace(self.choices, baseline=False) if run.start and self.choices else self.choices
        return replace(self, cases=self.cases.part(run, with_first=False), choices=choices)


@dataclass(frozen=True, slots=True)
class SampledToken:
    """A generated token, with what happened at the position that produced it."""

    id: int
    readings: Sequence[float]  # for each probe, after steering
    acted: Sequence[bool]  # for each edit of the case: it covers that position, and its gate was open
    logprob: float | None = None  # before temperature and truncation, as are those of `top_tokens`
    top_tokens: Sequence[tuple[int, float]] = ()
    finite: bool = True


@dataclass(slots=True)
class Output:
    logprobs: NDArray[np.float64] | None = None  # [cases, choices or tokens]
    kl: NDArray[np.float64] | None = None  # [cases, 1 or tokens]
    greedy: NDArray[np.bool_] | None = None  # [cases, tokens]
    top_ids: NDArray[np.int64] | None = None  # [cases, tokens, top]
    top_logprobs: NDArray[np.float64] | None = None
    top_token: int | None = None  # what the model would put after the prompt, in the first case
    states: NDArray[np.float32] | None = None  # [positions (1 when pooled), sites, what is read of each]
    token: SampledToken | None = None
    finite_kv: bool = True  # of a prefill, which has nothing else to show a NaN in

    def finite(self) -> bool:
        arrays = all(part is None or np.isfinite(part).all() for part in (self.logprobs, self.kl, self.states))
        return arrays and self.finite_kv and (self.token is None or self.token.finite)

    @property
    def by_case(self) -> dict[str, NDArray[Any]]:
        parts: dict[str, NDArray[Any] | None] = {"logprobs": self.logprobs, "kl": self.kl, "greedy": self.greedy}
        parts |= {"top_ids": self.top_ids, "top_logprobs": self.top_logprobs}
        return {name: part for name, part in parts.items() if part is not None}

    @classmethod
    def joined(cls, outputs: Sequence["Output"]) -> "Output":
        """One output with the cases of all of these, in turn."""
        parts: dict[str, Any] = {
            name: np.concatenate([output.by_case[name] for output in outputs]) for name in outputs[0].by_case
        }
        return replace(outputs[0], **parts)

    def of_cases(self, run: slice) -> "Output":
        parts: dict[str, Any] = {name: part[run] for name, part in self.by_case.items()}
        return replace(self, **parts)
