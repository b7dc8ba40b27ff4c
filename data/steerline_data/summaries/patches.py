"""The summary of a patch, exact or estimated. estimates.py explains `_amount` and `_weight`."""

import polars as pl

from steerline_data.schemas import PUSH_EFFECTS
from steerline_data.summaries import noise
from steerline_data.summaries.estimates import distinct, estimate, has_columns, with_value_of
from steerline_data.summaries.patch_points import (
    IS_ESTIMATED,
    IS_PATCHED,
    IS_PROMPT,
    IS_SOURCE,
    POSITION_UNLESS_IN_A_SPAN,
    log_odds_of_first_choice,
    naming_columns,
)


def of_patch(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns how far each patch moves the first choice's log-odds, as a share of the way from prompt to source."""
    may_be_axes = naming_columns(frame.filter(IS_PROMPT).collect())
    patched = _patched_rows(frame)
    estimated = _estimated_rows(frame, [*by, "site", *may_be_axes, "token"])
    every_point = patched if estimated is None else estimated
    axes = [axis for axis in may_be_axes if every_point[axis].is_not_null().any()]
    keys = distinct(*by, "site", *axes)
    if estimated is None:
        return _by_point(patched, keys)
    return _exact_where_known(_by_point(estimated, keys), _by_point(patched, keys), keys)


def _patched_rows(frame: pl.LazyFrame) -> pl.DataFrame:
    rows = _with_gaps(frame.filter(~IS_ESTIMATED).with_columns(_value=log_odds_of_first_choice()).collect())
    patched = rows.filter(IS_PATCHED).with_columns(
        POSITION_UNLESS_IN_A_SPAN, _change=pl.col("_value") - pl.col("_prompt")
    )
    return noise.scaled(noise.spread_pushes(patched, PUSH_EFFECTS), pl.col("_gap").sign())


def _estimated_rows(frame: pl.LazyFrame, columns: list[str]) -> pl.DataFrame | None:
    """Returns the estimates, or None if there are none. They may be millions, so only `columns` are read."""
    if not has_columns(frame, "change"):
        return None
    rows = frame.filter(~IS_PATCHED).select(
        *distinct("row", "run", *columns), _value=log_odds_of_first_choice(), _change="change"
    )
    estimated = _with_gaps(rows.collect()).filter(IS_ESTIMATED).with_columns(POSITION_UNLESS_IN_A_SPAN)
    return None if estimated.is_empty() else estimated


def _with_gaps(rows: pl.DataFrame) -> pl.DataFrame:
    """Gives each row its pair's `_gap`: how far the source's `_value` lies above the prompt's."""
    rows = with_value_of("prompt", IS_PROMPT, rows)
    rows = with_value_of("source", IS_SOURCE, rows)
    return rows.with_columns(_gap=pl.col("_source") - pl.col("_prompt"))


def _by_point(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Returns a row for each point, given each pair's `_change` there, and its `_gap` from prompt to source."""
    gap = pl.col("_gap")
    # Each pair is turned to face one way, or pairs whose answers are swapped would cancel.
    rows = rows.with_columns(_amount=pl.col("_change") * gap.sign(), _weight=gap.abs())
    more = []
    if rows["token"].is_not_null().any():
        more.append(pl.col("token").first())
    more.append(pl.col("_change").mean().alias("change"))
    return estimate(rows, keys, "effect", *more)


def _exact_where_known(estimated: pl.DataFrame, exact: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Puts the rows of the summary `exact` in place of those of `estimated`, and adds the estimates as columns."""
    estimates = estimated.select(*keys, estimate="change", estimated_effect="effect").with_row_index("_order")
    unverified = estimated.join(exact, keys, how="anti", nulls_equal=True)
    best = pl.concat([unverified.with_columns(exact=False), exact.with_columns(exact=True)], how="diagonal")
    best = best.join(estimates, keys, how="left", nulls_equal=True).sort("_order", nulls_last=True)
    of_noise = [column for column in exact.columns if column not in estimated.columns]
    return best.select(*estimated.columns, "estimate", "estimated_effect", "exact", *of_noise)
