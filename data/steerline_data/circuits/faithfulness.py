"""From each pair's measure in three runs, to the share of the behaviour that each circuit carries."""

import numpy as np
import polars as pl

from steerline_data.errors import SteerlineError
from steerline_data.summaries.estimates import estimate

_ROUNDING = 1e-5  # two measures that differ by less than this share are the same, in float32


def check_runs(runs: pl.DataFrame) -> None:
    """Refuses runs of which no share can be taken."""
    if np.allclose(runs["prompt"], runs["source"], rtol=_ROUNDING, atol=0):
        raise SteerlineError(
            "every prompt has the same measure as its source, so there is no difference for a circuit to carry; "
            "give sources that change the answer"
        )


def faithfulness_by_size(runs: pl.DataFrame) -> pl.DataFrame:
    """Returns how far each circuit moves the measure, as a share of the way from prompt to source."""
    change = pl.col("circuit") - pl.col("prompt")
    gap = pl.col("source") - pl.col("prompt")
    # Each pair is turned to face one way, or pairs whose answers are swapped would cancel.
    pairs = runs.with_columns(_amount=change * gap.sign(), _weight=gap.abs())
    return estimate(pairs, ["edges"], "faithfulness").drop("prompts").sort("edges")
