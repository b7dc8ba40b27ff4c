"""Means over prompts, with their intervals.

Every estimate is a ratio of two sums over prompts, `sum(_amount) / sum(_weight)`. For a plain mean, each prompt's
weight is 1. For a mean over tokens, its amount is the sum over its tokens, and its weight is their number.
Columns that start with `_` are working columns, which no summary keeps.
"""

from collections.abc import Sequence

import polars as pl
from scipy import stats

from steerline_data.errors import SteerlineError
from steerline_data.summaries import noise

_ALL_PROMPTS = pl.len()


def distinct(*columns: str) -> list[str]:
    """Returns the names without repeats, since `by` may name a column that a summary groups by anyway."""
    return list(dict.fromkeys(columns))


def has_columns(frame: pl.LazyFrame, *columns: str) -> bool:
    schema = frame.collect_schema()
    return all(column in schema for column in columns)


def estimate(
    prompts: pl.DataFrame, keys: list[str], name: str, *more: pl.Expr, count: pl.Expr = _ALL_PROMPTS
) -> pl.DataFrame:
    """Returns a row for each group of `keys`, given a row for each prompt in each group.

    The columns are the keys, `prompts`, the estimate under `name`, its 95% interval from `low` to `high`, the
    aggregates in `more`, and any bounds on noise. With equal weights, the interval is the usual t interval of a mean.
    `count` says how many of a group's prompts were measured, where some are listed only so that the group has a row.
    """
    weight = pl.col("_weight").cast(pl.Float64)
    ratio = pl.col("_amount").sum() / weight.sum()
    residual = pl.col("_amount") - ratio * weight
    standard_error = (residual.pow(2).sum() * count / (count - 1)).sqrt() / weight.sum()

    # polars cannot group by nothing, so `_group` is a key that all rows share.
    groups = prompts.with_columns(_group=pl.lit(0)).group_by(*distinct("_group", *keys), maintain_order=True)
    summary = groups.agg(
        count.alias("prompts"),
        ratio.alias(name),
        ratio.alias("low"),  # widened below
        ratio.alias("high"),
        standard_error.alias("_standard_error"),
        *more,
        *noise.aggregates(prompts),
    )
    summary = noise.with_bounds(summary)

    degrees_of_freedom = summary["prompts"].to_numpy() - 1.0
    margin = pl.col("_standard_error") * pl.Series(stats.t.ppf(noise.UPPER_QUANTILE, degrees_of_freedom))
    summary = summary.with_columns(pl.col("low") - margin, pl.col("high") + margin)
    return summary.drop("_group", "_standard_error").with_columns(pl.col(name, "low", "high").fill_nan(None))


def with_value_of(run: str, is_run: pl.Expr, rows: pl.DataFrame, on: Sequence[str] = ("row",)) -> pl.DataFrame:
    """Gives every row the `_value` that its prompt has in one run, such as "baseline", in a column `_baseline`.

    `is_run` picks that run's rows, and `on` names the columns that tell one prompt from another.
    """
    column = f"_{run}"
    values = rows.filter(is_run).select(*on, pl.col("_value").alias(column))
    if values.select(on).is_duplicated().any():
        raise SteerlineError("the table has several results for one `row`; summarise each job's table by itself")
    joined = rows.join(values, list(on), how="left", maintain_order="left")
    if joined[column].is_null().any():
        raise SteerlineError(f"an effect needs each prompt's {run} row; keep those when you filter the table")
    return joined
