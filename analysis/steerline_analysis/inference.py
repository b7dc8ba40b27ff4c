"""Estimates with 95% intervals, where the independent unit is a family of vignettes or a pair."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]
Indices = NDArray[np.integer]

LEVEL = 0.05
"""Two-sided. Every one-sided question is asked at half of it, so that tests and intervals agree."""
SIGN_FLIPS = 4095
"""Enumerates every flip of up to 12 families; more families get this many random flips."""


@dataclass(frozen=True)
class Estimate:
    """Arrays of one shape. `p` is two-sided, against zero. NaN marks what the data cannot give."""

    value: Floats
    low: Floats
    high: Floats
    p: Floats

    def __getitem__(self, index: int | tuple[int | slice, ...]) -> "Estimate":
        return Estimate(self.value[index], self.low[index], self.high[index], self.p[index])

    def as_dict(self) -> dict[str, float]:
        """For an estimate of one number."""
        return {"value": float(self.value), "low": float(self.low), "high": float(self.high), "p": float(self.p)}


def jackknife(statistic: Floats, resampled: Floats | None = None) -> Estimate:
    """Row 0 is a statistic on all families, row g the same without family g. For OLS weights this is CR3.

    `resampled` holds its draws under an independent source of error, whose variance is added.
    """
    value, replicates = statistic[0], statistic[1:]
    count = len(replicates)
    variance = (count - 1) / count * ((replicates - value) ** 2).sum(axis=0)
    if resampled is not None:
        variance = variance + resampled.var(axis=0, ddof=1)
    return _student(value, np.sqrt(variance), count - 1)


def mean_of(units: Floats) -> Estimate:
    """The mean over the first axis, whose rows are independent."""
    return _student(units.mean(axis=0), units.std(axis=0, ddof=1) / np.sqrt(len(units)), len(units) - 1)


def share_of(units: Floats) -> Estimate:
    """The mean of independent rows in [0, 1], with Wilson's interval, which does not collapse when all are 1."""
    count, share = len(units), units.mean(axis=0)
    z = special.ndtri(1 - LEVEL / 2)
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    reach = z * np.sqrt(share * (1 - share) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return Estimate(share, centre - reach, centre + reach, np.full_like(share, np.nan))


def sign_flip(values: Floats, families: NDArray[np.str_], seed: int) -> Estimate:
    """The mean of `values` [items, ...], tested by flipping the signs of whole families.

    Flipping a subset lowers the total exactly when that subset's mean is above the value under test. So the subsets'
    means give the p-value, and their quantiles the interval (Hartigan's typical values).
    """
    names, family = np.unique(families, return_inverse=True)
    subsets = _subsets(len(names), seed)[:, family].astype(np.float64)  # [flips, items]
    means = np.sort(np.tensordot(subsets / subsets.sum(axis=1, keepdims=True), values, axes=1), axis=0)
    outcomes = len(means) + 1
    tail = np.minimum((means <= 0).sum(axis=0), (means >= 0).sum(axis=0))
    p = np.minimum(1.0, 2 * (tail + 1) / outcomes)
    value = values.mean(axis=0)
    rank = int(LEVEL / 2 * outcomes)
    if rank == 0:  # five families or fewer: no outcome is rare enough to be excluded
        return Estimate(value, np.full_like(value, np.nan), np.full_like(value, np.nan), p)
    return Estimate(value, means[rank - 1], means[-rank], p)


def exceeding_p(observed: Floats, null: Floats) -> Floats:
    """The one-sided p of `observed` among the draws on the first axis of `null`. An undefined draw counts against."""
    p = (1 + (~(null < observed)).sum(axis=0)) / (len(null) + 1)
    return np.where(np.isnan(observed), np.nan, p)


def central_band(null: Floats) -> tuple[Floats, Floats]:
    """The range of the draws outside which `exceeding_p` is at most half the level. Needs 39 draws or more."""
    ordered = np.sort(null, axis=0)
    rank = int(LEVEL / 2 * (len(null) + 1))
    return ordered[rank - 1], ordered[-rank]


def _student(value: Floats, error: Floats, freedom: int) -> Estimate:
    reach = special.stdtrit(freedom, 1 - LEVEL / 2) * error
    with np.errstate(divide="ignore", invalid="ignore"):
        p = 2 * special.stdtr(freedom, -np.abs(value / error))
    return Estimate(value, value - reach, value + reach, p)


def _subsets(count: int, seed: int) -> Flags:
    if 2**count - 1 <= SIGN_FLIPS:
        return np.asarray((np.arange(1, 2**count)[:, None] >> np.arange(count)) & 1, dtype=np.bool_)
    drawn = np.random.default_rng(seed).random((SIGN_FLIPS, count)) < 0.5
    return drawn[drawn.any(axis=1)]
