"""How far rounding may have moved each effect and KL of a summary. docs/summaries.md gives the method.

A table that was made in half precision has, beside each result, what a few pushes too small to matter did to the same
prompt. Each of those is a sample of rounding. Here the samples of a case or a patch become a bound.
"""

from typing import TypeVar

import polars as pl
import pyarrow as pa
from scipy import stats

from steerline_data.schemas import PUSH_EFFECTS, PUSH_EXPECTED, PUSH_KL, PUSHES

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)
UPPER_QUANTILE = 0.975  # of a two-sided 95% interval
_PUSH_COLUMNS = [f"_push_{push}" for push in range(PUSHES)]


def stored_columns(frame: pl.LazyFrame) -> list[str]:
    """Returns the names of the pushes' columns in a table. One of float32 has none."""
    return [field.name for field in (PUSH_EFFECTS, PUSH_EXPECTED, PUSH_KL) if field.name in frame.collect_schema()]


def spread_pushes(frame: Frame, effects: pa.Field) -> Frame:
    """Gives each push's effect a column of its own, so that it can be averaged and scaled like the case's."""
    if effects.name not in frame.collect_schema():
        return frame
    pushes = pl.col(effects.name).list
    return frame.with_columns(pushes.get(push).alias(name) for push, name in enumerate(_PUSH_COLUMNS))


def spread_columns(frame: pl.LazyFrame) -> list[str]:
    """Returns the names of the columns that the bounds need, after `spread_pushes`."""
    return [name for name in (*_PUSH_COLUMNS, PUSH_KL.name) if name in frame.collect_schema()]


def scaled(rows: pl.DataFrame, factor: pl.Expr) -> pl.DataFrame:
    """Multiplies the pushes' effects by what the case's effect was multiplied by."""
    return rows.with_columns(pl.col(name) * factor for name in _PUSH_COLUMNS if name in rows.columns)


def aggregates(rows: pl.DataFrame) -> list[pl.Expr]:
    """Returns what `with_bounds` needs of each group, given a row for each prompt, which counts `_weight` times."""
    if _PUSH_COLUMNS[0] not in rows.columns:
        return []
    weight = pl.col("_weight").cast(pl.Float64)
    # Two estimates of the effect's standard error. The first has few samples. The second has many, but takes the
    # prompts' roundings to be independent, which they are not where prompts start alike.
    of_means = pl.mean_horizontal(pl.col(name).sum().pow(2) for name in _PUSH_COLUMNS).sqrt() / weight.sum()
    of_prompts = pl.mean_horizontal(pl.col(name).pow(2).sum() for name in _PUSH_COLUMNS).sqrt() / weight.sum()
    is_measured = pl.col(_PUSH_COLUMNS[0]).is_not_null().any()  # it is not where a case counts other tokens
    expressions = [
        pl.when(is_measured).then(of_means).alias("_error_of_means"),
        pl.when(is_measured).then(of_prompts).alias("_error_of_prompts"),
    ]
    if PUSH_KL.name in rows.columns:
        kl = pl.col(PUSH_KL.name)
        mean_kl = kl.dot(weight) / weight.sum()
        expressions.append(pl.when(kl.is_not_null().all()).then(mean_kl).alias("_kl_floor"))
    return expressions


def with_bounds(summary: pl.DataFrame) -> pl.DataFrame:
    """Puts `noise`, `within_noise` and their like for the KL in place of the `aggregates`."""
    if "_error_of_means" not in summary.columns:
        return summary
    by_means = pl.col("_error_of_means") * stats.t.ppf(UPPER_QUANTILE, PUSHES)
    samples = PUSHES * summary["prompts"].to_numpy()
    by_prompts = pl.col("_error_of_prompts") * pl.Series(stats.t.ppf(UPPER_QUANTILE, samples))
    summary = summary.with_columns(noise=pl.max_horizontal(by_means, by_prompts).fill_nan(None))
    summary = summary.with_columns(within_noise=pl.col("effect").abs() < pl.col("noise"))
    if "_kl_floor" in summary.columns:
        # A small KL is a squared length. With `d` the true change and `e` the rounding, |d + e|^2 - |d|^2 is
        # |e|^2 + 2 d.e. The floor estimates |e|^2 from few samples, so it is doubled. The second term is allowed
        # |d||e|, which is a cosine of 1/2 between two unrelated directions.
        floor = pl.col("_kl_floor")
        summary = summary.with_columns(kl_noise=2 * floor + (pl.col("kl") * floor).sqrt())
        summary = summary.with_columns(kl_within_noise=pl.col("kl") < pl.col("kl_noise"))
    return summary.drop("_error_of_means", "_error_of_prompts", "_kl_floor", strict=False)
