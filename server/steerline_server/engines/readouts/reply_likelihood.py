"""The readout of how likely a reply is under added vectors, and of how that changes with them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steerline_data.sites import Site
from steerline_server.engines.readouts.base import Readout, Result, last_output
from steerline_server.engines.tokens import Ids


@dataclass(frozen=True, eq=False)
class SteeredText:
    """A text with a reply, and where vectors are added to it.

    For as long as this object lives, an engine may keep the part of the text's pass that the vectors cannot change.
    """

    tokens: Ids
    reply: range  # the positions of the tokens whose prediction counts; never position 0
    layers: tuple[int, ...]  # ascending; a vector is added to the output of each
    steered: tuple[int, ...]  # the positions at which they are added: ascending, and before the reply's last token

    @property
    def predicting(self) -> range:
        """The positions whose states predict the reply."""
        return range(self.reply.start - 1, self.reply.stop - 1)

    @property
    def varying(self) -> range:
        """The positions from the first that is steered or predicts the reply, to the last that predicts it."""
        return range(min(self.steered[0], self.predicting.start), self.predicting.stop)


@dataclass(frozen=True, eq=False)
class ReplyLikelihood(Readout):
    """Gives a `Likelihood`. It is its item's only readout, and that item has one case, with no edits."""

    text: SteeredText
    vectors: NDArray[np.float32]  # [the text's layers, hidden]
    with_gradient: bool

    def sites_read(self, layers: int) -> Sequence[Site]:
        return (last_output(layers),)

    @property
    def positions_read(self) -> Sequence[int]:
        return self.text.predicting

    @property
    def case_bytes(self) -> int:
        return self.vectors.nbytes if self.with_gradient else 0


@dataclass(frozen=True, slots=True)
class Likelihood(Result):
    logprob: float  # the mean over the reply's tokens
    gradient: NDArray[np.float32] | None  # of `logprob` by the vectors, [layers, hidden]
    norms: NDArray[np.float32]  # [layers]: the median norm of the states that are steered, before their own addition

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.logprob) and (self.gradient is None or np.isfinite(self.gradient).all()))

    @property
    def message_bytes(self) -> int:
        return 0 if self.gradient is None else self.gradient.nbytes
