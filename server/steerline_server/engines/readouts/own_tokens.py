"""The readout of the logprobs of an item's own tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from steerline_data.sites import Site
from steerline_server.engines.readouts.base import Readout, last_output
from steerline_server.engines.readouts.logprobs import Logprobs, joined_kl

_TOKEN_BYTES = 17  # a logprob, a KL, and whether the token is the top one
_TOP_TOKEN_BYTES = 16  # an id and a logprob


@dataclass(frozen=True)
class OwnTokens(Readout):
    """Gives `TokenLogprobs` for the tokens at `positions`. It reads the state before each, since that predicts it."""

    positions: Sequence[int]  # ascending, and from 1
    kl: bool = False  # whether to give each case's KL from the first, for each of these tokens
    top: int = 0  # how many of the likeliest tokens to give at each position

    def sites_read(self, layers: int) -> Sequence[Site]:
        return (last_output(layers),)

    @cached_property
    def positions_read(self) -> Sequence[int]:
        return [position - 1 for position in self.positions]

    @property
    def case_bytes(self) -> int:
        return (_TOKEN_BYTES + _TOP_TOKEN_BYTES * self.top) * len(self.positions)

    @property
    def compares_with_first_case(self) -> bool:
        return self.kl


@dataclass(frozen=True, slots=True)
class TokenLogprobs(Logprobs):
    """`logprobs` and `kl` are [cases, tokens]."""

    greedy: NDArray[np.bool_]  # [cases, tokens]: whether the token is the likeliest one
    top_ids: NDArray[np.int64]  # [cases, tokens, top]: the likeliest first
    top_logprobs: NDArray[np.float64]  # [cases, tokens, top]

    @property
    def message_bytes(self) -> int:
        arrays = [self.logprobs, self.kl, self.greedy, self.top_ids, self.top_logprobs]
        return sum(array.nbytes for array in arrays if array is not None)

    def of_cases(self, run: slice) -> "TokenLogprobs":
        return TokenLogprobs(
            logprobs=self.logprobs[run],
            kl=self.kl_of_cases(run),
            greedy=self.greedy[run],
            top_ids=self.top_ids[run],
            top_logprobs=self.top_logprobs[run],
        )

    @classmethod
    def joined(cls, results: Sequence[Self]) -> Self:
        return cls(
            logprobs=np.concatenate([result.logprobs for result in results]),
            kl=joined_kl(results),
            greedy=np.concatenate([result.greedy for result in results]),
            top_ids=np.concatenate([result.top_ids for result in results]),
            top_logprobs=np.concatenate([result.top_logprobs for result in results]),
        )
