"""How well a probe's outputs match a target, with 95% intervals. Nothing is fitted here.

Every array is [examples]. `groups` numbers the examples that are not independent, such as the tokens of one prompt.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from sklearn.metrics import r2_score, roc_auc_score

Floats = NDArray[np.float64]
_UPPER_QUANTILE = 0.975
_NORMAL_QUANTILE = stats.norm.ppf(_UPPER_QUANTILE)
_SHARES = np.linspace(0, 1, 10_001)  # among which an interval's ends are looked for


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None


def auroc(positive: NDArray[np.bool_], margins: Floats, groups: NDArray[np.int64]) -> Estimate:
    """Returns the AUROC, which is under 0.5 where the probe ranks the sides the wrong way round.

    The interval is a score interval, with Hanley and McNeil's variance made symmetric in the two sides.
    """
    positives = _effective_count(groups[positive])
    negatives = _effective_count(groups[~positive])
    mean_count = (positives + negatives) / 2

    def variance(area: Floats) -> Floats:
        shared_by_pairs = (mean_count - 1) * ((1 - area) / (2 - area) + area / (1 + area))
        return area * (1 - area) * (1 + shared_by_pairs) / (positives * negatives)

    value = float(roc_auc_score(positive, margins))
    return Estimate(value, *_score_interval(value, variance))


def balanced_accuracy(positive: NDArray[np.bool_], margins: Floats, groups: NDArray[np.int64]) -> Estimate:
    """Returns the mean of the two sides' accuracies. Their Wilson intervals are added as independent errors are."""
    is_right = (margins > 0) == positive
    accuracies = []
    reaches_down = []
    reaches_up = []
    for side in (positive, ~positive):
        accuracy = float(is_right[side].mean())
        low, high = _wilson_interval(accuracy, _effective_count(groups[side]))
        accuracies.append(accuracy)
        reaches_down.append(accuracy - low)
        reaches_up.append(high - accuracy)
    value = sum(accuracies) / 2
    return Estimate(value, value - math.hypot(*reaches_down) / 2, value + math.hypot(*reaches_up) / 2)


def r_squared(target: Floats, predicted: Floats, groups: NDArray[np.int64]) -> Estimate:
    """Returns R², which is under 0 where the target's own mean would predict it better.

    1 - R² is a ratio of two sums over the groups. The interval is a t interval of its logarithm, whose standard error
    comes from leaving out each group in turn.
    """
    value = float(r2_score(target, predicted))
    errors = np.bincount(groups, (target - predicted) ** 2)  # [groups]
    deviations = np.bincount(groups, (target - target.mean()) ** 2)  # [groups]
    degrees_of_freedom = _effective_count(groups) - 2
    if degrees_of_freedom < 1 or np.count_nonzero(errors) < 2 or np.count_nonzero(deviations) < 2:
        return Estimate(value, None, None)
    without_each = np.log((errors.sum() - errors) / (deviations.sum() - deviations))  # [groups]
    standard_error = np.sqrt((len(errors) - 1) * without_each.var())
    factor = float(np.exp(standard_error * stats.t.ppf(_UPPER_QUANTILE, degrees_of_freedom)))
    unexplained = 1 - value
    return Estimate(value, 1 - unexplained * factor, 1 - unexplained / factor)


def _effective_count(groups: NDArray[np.int64]) -> float:
    """Returns how many independent examples these are worth, if each group's are all alike. It is Kish's formula."""
    sizes = np.bincount(groups).astype(np.float64)
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def _wilson_interval(share: float, count: float) -> tuple[float, float]:
    return _score_interval(share, lambda shares: shares * (1 - shares) / count)


def _score_interval(observed: float, variance: Callable[[Floats], Floats]) -> tuple[float, float]:
    """Returns the least and the greatest true value that the observed one is within 1.96 standard errors of.

    Each is judged by its own variance, so that a perfect score on few examples still has a wide interval.
    """
    candidates = np.append(_SHARES, observed)
    plausible = candidates[abs(candidates - observed) <= _NORMAL_QUANTILE * np.sqrt(variance(candidates))]
    return float(plausible.min()), float(plausible.max())
