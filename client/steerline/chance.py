"""Telling a fitted direction's held-out score from luck."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import polars as pl

_LEVEL = 0.05
# The best of many layers has had many tries at luck, so its p-value is multiplied by their number. Neighbouring layers
# score much alike, so a model's layers are taken for at most this many independent tries.
_MOST_TRIES = 5
_CONVINCING = 0.9  # a score that is not called chance, however few the examples


def balanced_count(positive: NDArray[np.bool_], groups: NDArray[np.int64]) -> int:
    """Returns how many examples, half on each side, would give a balanced accuracy that is as noisy as these give.

    The members of a group are not independent, so it counts once on each side that it has.
    """
    positives = len(np.unique(groups[positive]))
    negatives = len(np.unique(groups[~positive]))
    return round(4 * positives * negatives / (positives + negatives))


def chance_warning(scores: "pl.DataFrame", examples: int) -> str:
    """Returns a warning if no layer's held-out score is clearly above chance, and '' otherwise.

    `examples` is the number of independent examples that were held out.
    """
    scored = scores.drop_nulls("score")
    if scored.is_empty():
        return ""
    scored = scored.filter(scored["score"].is_finite())
    if scored.is_empty():
        return "the held-out score is not a number at any layer, so this vector may mean nothing; give more examples"
    best = scored.sort("score").row(-1, named=True)
    tries = min(len(scored), _MOST_TRIES)
    by_luck = tries * _p_value(best["metric"], best["score"], examples)
    if best["score"] >= _CONVINCING or by_luck <= _LEVEL:
        return ""
    return (
        f"the held-out {best['metric']} cannot be told from chance at any layer (at best {best['score']:.2f}, at layer "
        f"{best['layer']}, on {examples} examples), so this vector may mean nothing; give more examples or clearer "
        "ones, or read other positions"
    )


def _p_value(metric: str, score: float, examples: int) -> float:
    """Returns how often predictions that know nothing of the target would score as well."""
    from scipy import stats

    if metric != "r2":
        correct = round(score * examples)
        return float(stats.binom.sf(correct - 1, examples, 0.5))
    if score <= 0 or examples <= 2:
        return 1.0
    # R² is at most the squared correlation of prediction and target, which by luck is Beta(1/2, (n - 2)/2).
    # Half of those correlations are negative.
    return float(stats.beta.sf(score, 0.5, (examples - 2) / 2)) / 2
