"""How far rounding may have moved each effect and KL of a summary. docs/summaries.md gives the method.

A table that was made in half precision has, beside each result, what a few pushes too small to matter did to the same
prompt. Each of those is a sample of rounding. Here the samples of a case or a cell become a bound.
"""

from typing import TypeVar

import polars as pl
import pyarrow as pa
from scipy import stats

from steerline_data.schemas import PUSH_EFFECTS, PUSH_EXPECTED, PUSH_KL, PUSHES

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)
_col = pl.col
_EFFECTS = [f"_push_{push}" for push in range(PUSHES)]


def stored_columns(frame: pl.LazyFrame) -> list[str]:
    """Returns the names of the pushes' columns in a table. One of float32 has none."""
    return [field.name for field in (PUSH_EFFECTS, PUSH_EXPECTED, PUSH_KL) if field.name in frame.collect_schema()]


def spread_pushes(frame: Frame, effects: pa.Field) -> Frame:
    """Gives each push's effect a column of its own, so that it can be averaged and scaled like the case's."""
    if effects.name not in frame.collect_schema():
        return frame
    return frame.with_columns(_col(effects.name).list.get(push).alias(name) for push, name in enumerate(_EFFECTS))


def spread_columns(frame: pl.LazyFrame) -> list[str]:
    """Returns the names of the columns that the bounds need, after `spread_pushes`."""
    return [name for name in (*_EFFECTS, PUSH_KL.name) if name in frame.collect_schema()]


def scaled(rows: pl.DataFrame, factor: pl.Expr) -> pl.DataFrame:
    """Multiplies the pushes' effects by what the case's effect was multiplied by."""
    return rows.with_columns(_col(name) * factor for name in _EFFECTS if name in rows.columns)


def sums(rows: pl.DataFrame) -> list[pl.Expr]:
    """What to aggregate for `with_bounds`, from a row for each prompt, which counts `_weight` times."""
    if _EFFECTS[0] not in rows.columns:
        return []
    weight = _col("_weight").cast(pl.Float64)
    # Two estimates of the effect's standard error. The first has few samples. The second has many, but takes the
    # prompts' roundings to be independent, which they are not where prompts start alike.
    of_means = pl.mean_horizontal(_col(name).sum().pow(2) for name in _EFFECTS).sqrt() / weight.sum()
    of_prompts = pl.mean_horizontal(_col(name).pow(2).sum() for name in _EFFECTS).sqrt() / weight.sum()
    found = [of_means.alias("_error_of_means"), of_prompts.alias("_error_of_prompts")]
    if PUSH_KL.name in rows.columns:
        kl = _col(PUSH_KL.name)
        found.append(pl.when(kl.is_not_null().all()).then(kl.dot(weight) / weight.sum()).alias("_kl_floor"))
    return found


def with_bounds(summary: pl.DataFrame) -> pl.DataFrame:
    """Puts `noise`, `within_noise` and their like for the KL in place of the `sums`."""
    if "_error_of_means" not in summary.columns:
        return summary
    by_means = _col("_error_of_means") * stats.t.ppf(0.975, PUSHES)
    by_prompts = _col("_error_of_prompts") * pl.Series(stats.t.ppf(0.975, PUSHES * summary["prompts"].to_numpy()))
    summary = summary.with_columns(noise=pl.max_horizontal(by_means, by_prompts).fill_nan(None))
    summary = summary.with_columns(within_noise=_col("effect").abs() < _col("noise"))
    if "_kl_floor" in summary.columns:
        # A small KL is a squared length. With `d` the true change and `e` the rounding, |d + e|^2 - |d|^2 is
        # |e|^2 + 2 d.e. The floor estimates |e|^2 from few samples, so it is doubled. The second term is allowed
        # |d||e|, which is a cosine of 1/2 between two unrelated directions.
        floor = _col("_kl_floor")
        summary = summary.with_columns(kl_noise=2 * floor + (_col("kl") * floor).sqrt())
        summary = summary.with_columns(kl_within_noise=_col("kl") < _col("kl_noise"))
    return summary.drop("_error_of_means", "_error_of_prompts", "_kl_floor", strict=False)
