"""Telling a fitted direction's held-out score from luck."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import polars as pl

_LEVEL = 0.05
_TRIES = 5  # the best of many layers is luckier than one, but neighbours are near copies, so they count as so many
_CONVINCING = 0.9  # an accuracy that is not called chance, however few the examples


def balanced_count(positive: NDArray[np.bool_]) -> int:
    """How many examples, half on each side, would give a balanced accuracy that is as noisy as these give."""
    positives = int(positive.sum())
    return round(4 * positives * (len(positive) - positives) / len(positive))


def chance_warning(scores: "pl.DataFrame", examples: int) -> str:
    """Says so if no layer's held-out score is clearly above chance; else gives ''.

    `examples` is how many independent ones were held out.
    """
    from scipy import stats

    scored = scores.drop_nulls("score")
    if scored.is_empty():
        return ""
    best = scored.sort("score").row(-1, named=True)
    if best["metric"] == "r2":
        above_chance = best["score"] > 0
    else:
        by_luck = stats.binom.sf(round(best["score"] * examples) - 1, examples, 0.5)
        above_chance = best["score"] >= _CONVINCING or by_luck * min(len(scored), _TRIES) <= _LEVEL
    if above_chance:
        return ""
    return (
        f"the held-out {best['metric']} cannot be told from chance at any layer (at best {best['score']:.2f}, at layer "
        f"{best['layer']}, on {examples} examples), so this vector may mean nothing; give more examples or clearer "
        "ones, or read other positions"
    )
