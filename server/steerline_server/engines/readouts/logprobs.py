"""What the readouts of logprobs have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steerline_server.engines.readouts.base import CaseResult


@dataclass(frozen=True, slots=True)
class Logprobs(CaseResult):
    """The logprobs of some choices or tokens under each case."""

    logprobs: NDArray[np.float64]  # [cases, choices or tokens]
    kl: NDArray[np.float64] | None  # [cases, 1 or tokens]: from the first case's distribution, if it was asked for

    def is_finite(self) -> bool:
        if self.kl is not None and not np.isfinite(self.kl).all():
            return False
        return bool(np.isfinite(self.logprobs).all())

    @property
    def message_bytes(self) -> int:
        kl_bytes = 0 if self.kl is None else self.kl.nbytes
        return self.logprobs.nbytes + kl_bytes

    def kl_of_cases(self, run: slice) -> NDArray[np.float64] | None:
        return None if self.kl is None else self.kl[run]


def joined_kl(results: Sequence[Logprobs]) -> NDArray[np.float64] | None:
    """Joins the KLs of one readout's results, which either all have one or all have none."""
    kls = [result.kl for result in results if result.kl is not None]
    return np.concatenate(kls) if kls else None
