"""Means by the factors' designed levels: the direct test of whether one factor multiplies another."""

from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from steerline_analysis.inference import Floats, Indices, mean_of


def cell_means(
    measures: Mapping[str, Floats], levels: Mapping[str, Indices], families: NDArray[np.str_]
) -> pl.DataFrame:
    """`measure`, `cell`, `mean`, `low`, `high`, for every combination of the factors' `levels`."""
    rows = []
    for measure, values in measures.items():
        for cell in product((0, 1), repeat=len(levels)):
            inside = np.all([column == level for column, level in zip(levels.values(), cell, strict=True)], axis=0)
            mean = mean_of(_family_means(values[inside], families[inside]))
            name = ", ".join(f"{factor}={level}" for factor, level in zip(levels, cell, strict=True))
            rows.append((measure, name, float(mean.value), float(mean.low), float(mean.high)))
    return pl.DataFrame(rows, schema=["measure", "cell", "mean", "low", "high"], orient="row").fill_nan(None)


def cell_interactions(
    measures: Mapping[str, Floats], levels: Mapping[str, Indices], families: NDArray[np.str_]
) -> Sequence[dict[str, Any]]:
    """For every two factors: how much more one raises a measure when the other is present than when it is absent."""
    return [
        {
            "factors": [first, second],
            "measure": measure,
            # Each of the four cells is a quarter of a family, hence the 4.
            **mean_of(
                4 * _family_means(values * (2 * levels[first] - 1) * (2 * levels[second] - 1), families)
            ).as_dict(),
        }
        for first, second in combinations(levels, 2)
        for measure, values in measures.items()
    ]


def _family_means(values: Floats, families: NDArray[np.str_]) -> Floats:
    return np.array([values[families == name].mean() for name in np.unique(families)])
