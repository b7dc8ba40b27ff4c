"""How well a patch's estimates agree with the exact runs of the largest."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import polars as pl

_FEWEST_FOR_A_CORRELATION = 3  # two points always lie on a line


@dataclass(frozen=True)
class Agreement:
    """Compares `estimated_effect` with `effect` over a summary's exact rows. What they are too few for is None."""

    points: int  # the summary's rows
    verified: int  # those that were also run exactly
    correlation: float | None  # Pearson's
    median_error: float | None  # absolute, and like an effect a share of the way from prompt to source
    worst_error: float | None

    @classmethod
    def of(cls, summary: "pl.DataFrame") -> "Agreement":
        verified = summary.filter("exact")
        compared = verified.drop_nulls(["effect", "estimated_effect"])
        if compared.is_empty():
            return cls(len(summary), len(verified), correlation=None, median_error=None, worst_error=None)
        exact = compared["effect"].to_numpy()
        estimated = compared["estimated_effect"].to_numpy()
        correlation = None
        if len(compared) >= _FEWEST_FOR_A_CORRELATION and np.ptp(exact) and np.ptp(estimated):
            correlation = float(np.corrcoef(exact, estimated)[0, 1])
        errors = abs(estimated - exact)
        return cls(len(summary), len(verified), correlation, float(np.median(errors)), float(errors.max()))

    def __str__(self) -> str:
        if not self.verified:
            return "No point was run exactly, so the estimates' errors are unknown."
        lines = [f"{self.verified:,} of {self.points:,} points were also run exactly."]
        if self.correlation is not None:
            lines.append(f"There, estimated and exact effects have a correlation of {self.correlation:.3f}.")
        if self.worst_error is not None:
            lines.append(f"The median error is {self.median_error:.2g}, and the worst {self.worst_error:.2g}.")
        return "\n".join(lines)


def has_estimates(summary: "pl.DataFrame") -> bool:
    return "estimated_effect" in summary.columns
