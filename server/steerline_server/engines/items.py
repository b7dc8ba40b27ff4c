"""The work that an engine is given, and what it gives back. An experiment is prompts x cases x readouts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steerline_data.sae import Sae
from steerline_data.sites import Site
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.generation import Stream
from steerline_server.engines.readouts.sample import Sample, SampledToken
from steerline_server.engines.tokens import Ids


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
