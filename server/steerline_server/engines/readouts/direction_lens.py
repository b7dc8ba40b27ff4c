"""The readout of the tokens that directions of the residual stream promote."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steerline_data.sites import Site
from steerline_server.engines.readouts.base import Readout, Result

_TOP_TOKEN_BYTES = 8  # an id and a score


@dataclass(frozen=True)
class DirectionLens(Readout):
    """Gives `TopTokens`. It needs only the model's head, so its item has no tokens."""

    directions: NDArray[np.float32]  # [directions, hidden], each of length 1
    count: int

    def sites_read(self, layers: int) -> Sequence[Site]:
        return ()

    @property
    def case_bytes(self) -> int:
        return _TOP_TOKEN_BYTES * self.count * len(self.directions)


@dataclass(frozen=True, slots=True)
class TopTokens(Result):
    scores: NDArray[np.float32]  # [directions or states, count]: the highest first
    ids: NDArray[np.int32]  # [directions or states, count]

    @classmethod
    def from_columns(cls, columns: NDArray[np.float32]) -> "TopTokens":
        """Takes [directions or states, 2 * count], as a lens leaves the device: the scores, and then the ids."""
        scores, ids = np.split(columns, 2, axis=1)
        return cls(scores, ids.astype(np.int32))

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.scores).all())

    @property
    def message_bytes(self) -> int:
        return self.scores.nbytes + self.ids.nbytes
