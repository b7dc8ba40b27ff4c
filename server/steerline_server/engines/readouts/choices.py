"""The readout of each choice's logprob after the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from steerline_data.sites import Site
from steerline_server.engines.readouts.base import Readout, last_output
from steerline_server.engines.readouts.logprobs import Logprobs, joined_kl
from steerline_server.engines.tokens import Ids

_FLOAT_BYTES = 8


@dataclass(frozen=True)
class Choices(Readout):
    """Gives `ChoiceLogprobs`. It reads the state before each token of each choice, since that predicts the token."""

    tokens: tuple[Ids, ...]  # of each choice
    # With choices of one token, a case may skip the rest of the vocabulary. Its logprobs are then off by a constant.
    logits_suffice: bool = False
    baseline: bool = True  # whether the item's first case is the baseline, which never skips the vocabulary
    kl: bool = False  # whether to give each case's KL from the first, for the token after the prompt

    def sites_read(self, layers: int) -> Sequence[Site]:
        return (last_output(layers),)

    @cached_property
    def continuations(self) -> tuple[Ids, ...]:
        return tuple(choice[:-1] for choice in self.tokens)

    @property
    def case_bytes(self) -> int:
        kl_bytes = _FLOAT_BYTES if self.kl else 0
        return _FLOAT_BYTES * len(self.tokens) + kl_bytes

    @property
    def compares_with_first_case(self) -> bool:
        return self.kl

    def without_first_case(self) -> Self:
        return replace(self, baseline=False)


@dataclass(frozen=True, slots=True)
class ChoiceLogprobs(Logprobs):
    """`logprobs` is [cases, choices], and `kl` is [cases, 1]."""

    top_token: int | None  # what the first case would put after the prompt; None if it skipped the vocabulary

    def of_cases(self, run: slice) -> "ChoiceLogprobs":
        return ChoiceLogprobs(self.logprobs[run], self.kl_of_cases(run), self.top_token)

    @classmethod
    def joined(cls, results: Sequence[Self]) -> Self:
        logprobs = np.concatenate([result.logprobs for result in results])
        return cls(logprobs, joined_kl(results), results[0].top_token)
