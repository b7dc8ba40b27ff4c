"""The summary of a patch, exact or estimated. estimates.py explains `_amount` and `_weight`."""

import polars as pl

from steerline_data.errors import SteerlineError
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
    scored = frame.filter(~IS_ESTIMATED).with_columns(_value=log_odds_of_first_choice()).collect()
    scored = with_value_of("prompt", IS_PROMPT, scored)
    scored = with_value_of("source", IS_SOURCE, scored)
    scored = scored.with_columns(POSITION_UNLESS_IN_A_SPAN, _gap=pl.col("_source") - pl.col("_prompt"))
    patched = scored.filter(IS_PATCHED).with_columns(_change=pl.col("_value") - pl.col("_prompt"))
    patched = noise.scaled(noise.spread_pushes(patched, PUSH_EFFECTS), pl.col("_gap").sign())

    prompts = scored.filter(IS_PROMPT)
    may_be_axes = naming_columns(prompts)
    estimated = _estimated_rows(frame, [*by, "site", *may_be_axes, "token"], prompts)
    every_point = patched if estimated is None else estimated
    axes = [axis for axis in may_be_axes if every_point[axis].is_not_null().any()]
    keys = distinct(*by, "site", *axes)
    if estimated is None:
        return _by_point(patched, keys)
    return _exact_where_known(_by_point(estimated, keys), _by_point(patched, keys), keys)


def _estimated_rows(frame: pl.LazyFrame, columns: list[str], prompts: pl.DataFrame) -> pl.DataFrame | None:
    """Returns the estimates, each with its prompt's `_gap`, or None. Of their many rows, it reads `columns`."""
    if not has_columns(frame, "change"):
        return None
    gap = pl.col("row").replace_strict(prompts["row"], prompts["_gap"], default=None, return_dtype=pl.Float64)
    rows = frame.filter(IS_ESTIMATED).with_columns(POSITION_UNLESS_IN_A_SPAN)
    estimated = rows.select(*distinct(*columns), _change="change", _gap=gap).collect()
    if estimated["_gap"].is_null().any():
        raise SteerlineError("an effect needs each pair's prompt and source rows; keep those when you filter")
    return None if estimated.is_empty() else estimated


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
