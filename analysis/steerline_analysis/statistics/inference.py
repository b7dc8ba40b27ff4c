"""Estimates with 95% intervals, where the independent unit is a family of vignettes or a pair.

`replicates` are a statistic [1 + families, ...]: row 0 is its value on all G families, and row g its value without
family g. `resampled` are draws [draws, ...] of the same statistic under an independent source of error.
"""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy import special
from statsmodels.stats.proportion import proportion_confint
from statsmodels.stats.weightstats import DescrStatsW

Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]
Integers = NDArray[np.integer]
Families = NDArray[np.str_]
"""[observations]: the name of each observation's family."""

LEVEL = 0.05
"""Two-sided. Every one-sided question is asked at half of it, so that tests and intervals agree."""
MIN_UNITS = 10
"""The fewest pairs or families that a claim is judged on."""
SIGN_FLIPS = 4095
"""Enumerates every flip of up to 12 families; more families get this many random flips."""
ALL_FAMILIES = 0
"""The row of `replicates` that leaves no family out."""
SCALED_ONCE = 0
"""The place, on the second axis of betas' replicates, of those in the units of all the observations."""
_LARGEST_R = 1 - 1e-12
"""Keeps Fisher's z finite."""


class Interval(TypedDict):
    value: float
    low: float
    high: float


class IntervalWithP(Interval):
    p: float


@dataclass(frozen=True)
class Estimate:
    """Four arrays of one shape. `p` is two-sided, against zero. NaN marks what the data cannot give."""

    value: Floats
    low: Floats
    high: Floats
    p: Floats

    def __getitem__(self, index: int | tuple[int | slice, ...]) -> "Estimate":
        return Estimate(self.value[index], self.low[index], self.high[index], self.p[index])

    def as_dict(self) -> IntervalWithP:
        """Returns an estimate of one number as plain floats."""
        return {"value": float(self.value), "low": float(self.low), "high": float(self.high), "p": float(self.p)}


@dataclass(frozen=True)
class NullBand:
    low: Floats
    high: Floats


def jackknife(replicates: Floats) -> Estimate:
    """Returns the statistic [...] with Student's interval, from the jackknife's variance."""
    error = np.sqrt(_jackknife_variance(replicates))
    return _student(replicates[ALL_FAMILIES], error, _degrees_of_freedom(replicates))


def jackknife_beta(replicates: Floats, resampled: Floats | None = None) -> Estimate:
    """Returns the estimate [...] of betas, or of a function of them, from `replicates` [1 + families, 2, ...].

        variance = the larger of the two jackknife variances + the variance of `resampled`

    On the second axis the columns were z-scored once (which makes this CR3), and afresh for each fit. CR3 alone
    misses the error in the scales, and the other alone is too narrow near zero.
    """
    variance = _jackknife_variance(replicates).max(axis=0)
    if resampled is not None:
        variance = variance + resampled.var(axis=0, ddof=1)
    return _student(replicates[ALL_FAMILIES, SCALED_ONCE], np.sqrt(variance), _degrees_of_freedom(replicates))


def jackknife_r(replicates: Floats, resampled: Floats | None = None) -> Estimate:
    """Returns the estimate [...] of a correlation. The interval is made for z = artanh(r), and mapped back."""
    z = _fisher(replicates)
    variance = _jackknife_variance(z)
    if resampled is not None:
        variance = variance + _fisher(resampled).var(axis=0, ddof=1)
    estimate = _student(z[ALL_FAMILIES], np.sqrt(variance), _degrees_of_freedom(z))
    return Estimate(replicates[ALL_FAMILIES], np.tanh(estimate.low), np.tanh(estimate.high), estimate.p)


def jackknife_r2(replicates: Floats, resampled: Floats | None = None) -> Estimate:
    """Returns the estimate [...] of R2, whose interval is the square of the multiple correlation's. It has no p.

    A fit flatters itself, so on Fisher's scale the lower end also drops by the jackknife's estimate of the bias:

        bias = (G - 1) * (mean over g of z_g - z_all)
    """
    r = np.sqrt(replicates.clip(min=0))
    resampled_r = None if resampled is None else np.sqrt(resampled.clip(min=0))
    estimate = jackknife_r(r, resampled_r)
    bias = _degrees_of_freedom(r) * (_fisher(r[1:]).mean(axis=0) - _fisher(r[ALL_FAMILIES]))
    low = np.tanh(_fisher(estimate.low) - bias.clip(min=0)).clip(min=0)
    return Estimate(replicates[ALL_FAMILIES], low**2, estimate.high**2, np.full_like(low, np.nan))


def mean_of(units: Floats) -> Estimate:
    """Returns the mean [...] of independent `units` [units, ...], with Student's interval."""
    sample = DescrStatsW(units.reshape(len(units), -1))
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = sample.mean
        low, high = sample.tconfint_mean(LEVEL)
        _t, p, _freedom = sample.ttest_mean()
    shape = units.shape[1:]
    return Estimate(np.reshape(mean, shape), np.reshape(low, shape), np.reshape(high, shape), np.reshape(p, shape))


def clustered_mean(values: Floats, families: Families) -> Estimate:
    """Returns the mean [...] of `values` [observations, ...], with an intercept's cluster-robust interval (CR1).

    That is Student's interval of one pseudo-value for each family, which in families of equal size is its mean:

        pseudo-value = mean + the sum of the family's residuals * G / observations
    """
    mean = values.mean(axis=0)
    residual_sums = family_sums(values - mean, families)  # [families, ...]
    return mean_of(mean + residual_sums * len(residual_sums) / len(values))


def ratio_of_means(numerators: Floats, denominators: Floats) -> Interval:
    """Returns mean(numerators) / mean(denominators), for two measures [units] of the same independent units.

    The interval is Fieller's: every ratio r for which Student's interval of `numerators - r * denominators` holds 0.
    Its ends solve a quadratic in r. It is bounded only if the denominators' own interval excludes 0, which it must.
    """
    units = len(numerators)
    means = np.array([numerators.mean(), denominators.mean()])
    covariance_of_means = np.cov(numerators, denominators) / units
    t = special.stdtrit(units - 1, 1 - LEVEL / 2)
    # With w = (1, -r), the ends are where (w . means)^2 = t^2 * w' covariance w, that is, a r^2 - 2 b r + c = 0.
    form = np.outer(means, means) - t**2 * covariance_of_means
    a = form[1, 1]
    b = form[0, 1]
    c = form[0, 0]
    assert a > 0
    half_width = np.sqrt(max(b**2 - a * c, 0)) / a  # only rounding makes it negative
    return Interval(value=float(means[0] / means[1]), low=float(b / a - half_width), high=float(b / a + half_width))


def family_sums(values: Floats, families: Families) -> Floats:
    """Returns the sums [families, ...] of `values` [observations, ...], in the order of the families' names."""
    names, family_of_observation = np.unique(families, return_inverse=True)
    sums = np.zeros((len(names), *values.shape[1:]))
    np.add.at(sums, family_of_observation, values)
    return sums


def family_means(values: Floats, families: Families) -> Floats:
    """Returns the means [families, ...] of `values` [observations, ...], in the order of the families' names."""
    sizes = np.unique_counts(families).counts
    return np.asarray((family_sums(values, families).T / sizes).T)


def share_of(units: Floats) -> Estimate:
    """Returns the mean [...] of independent `units` [units, ...] that lie in [0, 1]. It has no p.

    The interval is Wilson's, which does not collapse when all are 1.
    """
    share = units.mean(axis=0)
    low, high = proportion_confint(units.sum(axis=0), len(units), LEVEL, method="wilson")
    return Estimate(share, np.asarray(low), np.asarray(high), np.full_like(share, np.nan))


def fewest_to_exceed(bound: float) -> int:
    """Returns the fewest units whose `share_of` can lie wholly above `bound`. At best it starts at n / (n + z^2)."""
    z = special.ndtri(1 - LEVEL / 2)
    return int(z**2 * bound / (1 - bound)) + 1


def sign_flip(values: Floats, families: Families, seed: int) -> Estimate:
    """Returns the mean [...] of `values` [observations, ...], tested by flipping the signs of whole families.

    Flipping a subset lowers the total exactly when that subset's mean is above the value under test. So the subsets'
    means give the p-value, and their quantiles the interval (Hartigan's typical values).
    """
    names, family_of_observation = np.unique(families, return_inverse=True)
    flipped = _subsets(len(names), seed)[:, family_of_observation].astype(np.float64)  # [flips, observations]
    weights = flipped / flipped.sum(axis=1, keepdims=True)
    subset_means = np.sort(np.tensordot(weights, values, axes=1), axis=0)  # [flips, ...]
    outcomes = len(subset_means) + 1  # the data as they are count as one
    smaller_tail = np.minimum((subset_means <= 0).sum(axis=0), (subset_means >= 0).sum(axis=0))
    p = np.minimum(1.0, 2 * (smaller_tail + 1) / outcomes)
    mean = values.mean(axis=0)
    rank = int(LEVEL / 2 * outcomes)
    if rank == 0:  # five families or fewer: no outcome is rare enough to be excluded
        return Estimate(mean, np.full_like(mean, np.nan), np.full_like(mean, np.nan), p)
    return Estimate(mean, subset_means[rank - 1], subset_means[-rank], p)


def exceeding_p(observed: Floats, null: Floats) -> Floats:
    """Returns the one-sided p [...] of `observed` [...] among the draws `null` [draws, ...].

    p = (1 + the draws that are not below it, undefined ones included) / (draws + 1)
    """
    not_below = ~(null < observed)
    p = (1 + not_below.sum(axis=0)) / (len(null) + 1)
    return np.where(np.isnan(observed), np.nan, p)


def central_band(null: Floats) -> NullBand:
    """Returns the range [...] of `null` [39 or more draws, ...] beyond which `exceeding_p` is at most LEVEL / 2."""
    ordered = np.sort(null, axis=0)
    rank = int(LEVEL / 2 * (len(null) + 1))
    return NullBand(ordered[rank - 1], ordered[-rank])


def _jackknife_variance(replicates: Floats) -> Floats:
    """Returns (G - 1) / G * the sum over g of (the statistic without g - the statistic on all)^2."""
    families = len(replicates) - 1
    deviations = replicates[1:] - replicates[ALL_FAMILIES]
    return np.asarray((families - 1) / families * (deviations**2).sum(axis=0))


def _degrees_of_freedom(replicates: Floats) -> int:
    families = len(replicates) - 1
    return families - 1


def _fisher(r: Floats) -> Floats:
    return np.asarray(np.arctanh(np.clip(r, -_LARGEST_R, _LARGEST_R)))


def _student(value: Floats, error: Floats, freedom: int) -> Estimate:
    half_width = special.stdtrit(freedom, 1 - LEVEL / 2) * error
    with np.errstate(divide="ignore", invalid="ignore"):
        p = 2 * special.stdtr(freedom, -np.abs(value / error))
    return Estimate(value, value - half_width, value + half_width, p)


def _subsets(families: int, seed: int) -> Flags:
    """Returns subsets [flips, families] that are not empty: all of them, or a random sample if they are too many."""
    if 2**families - 1 <= SIGN_FLIPS:
        numbers = np.arange(1, 2**families)
        bits = (numbers[:, None] >> np.arange(families)) & 1
        return np.asarray(bits, dtype=np.bool_)
    drawn = np.random.default_rng(seed).random((SIGN_FLIPS, families)) < 0.5
    return drawn[drawn.any(axis=1)]
