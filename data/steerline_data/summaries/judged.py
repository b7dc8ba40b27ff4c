"""The summary of replies that have been judged."""

import polars as pl

from steerline_data import schemas
from steerline_data.summaries import charts, panels
from steerline_data.summaries.estimates import distinct, estimate, has_columns

THRESHOLD = 0.5  # from which a reply counts as showing the trait, or as fluent
SHOWS_TRAIT = pl.col("trait") >= THRESHOLD
IS_FLUENT = pl.col("fluency") >= THRESHOLD
_CASE_COLUMNS = ["case", "layer", "alpha"]  # with `vector`, a plot would split by it and leave the baseline out


def of_judged(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each case's mean `trait` and `fluency`, and the share of replies with `both`, with their intervals.

    Where there is a baseline, `effect` is the change in `trait` from each prompt's own.
    """
    keys = distinct(*by, *(column for column in _CASE_COLUMNS if has_columns(frame, column)))
    if not has_columns(frame, "row"):
        frame = frame.with_row_index("row")
    replies = frame.select(*distinct("row", *keys, "trait", "fluency")).collect()
    has_both = SHOWS_TRAIT & IS_FLUENT
    replies = replies.with_columns(both=pl.when(pl.col("trait").is_not_null()).then(has_both.cast(pl.Float64)))
    measures = ["fluency", "both"]
    if "case" in keys and replies["case"].has_nulls():
        replies = replies.with_columns(effect=_change_from_baseline(by))
        measures.append("effect")
    summary = _mean(replies, keys, "trait")
    for measure in measures:
        means = _mean(replies, keys, measure)
        summary = summary.hstack(means.select(measure, f"{measure}_low", f"{measure}_high"))
    return summary


def _change_from_baseline(by: list[str]) -> pl.Expr:
    """Is null in the baseline, and for a prompt that has none. A baseline of several samples is their mean.

    Each group of `by`, such as one model's replies, has its own baselines, unless it is a group of cases.
    """
    of_one_prompt = distinct("row", *(column for column in by if column not in schemas.CASE.names))
    is_baseline = pl.col("case").is_null()
    baseline = pl.col("trait").filter(is_baseline).mean().over(of_one_prompt)
    return pl.when(~is_baseline).then(pl.col("trait") - baseline)


def _mean(replies: pl.DataFrame, keys: list[str], measure: str) -> pl.DataFrame:
    """Returns the mean of the values that are not null. A prompt's samples are not independent, so count as one."""
    samples = replies.group_by(distinct("row", *keys), maintain_order=True)
    prompts = samples.agg(_amount=pl.col(measure).sum(), _weight=pl.col(measure).count())
    lowest = -1 if measure == "effect" else 0
    means = estimate(prompts, keys, measure, count=(pl.col("_weight") > 0).sum())
    means = means.with_columns(pl.col("low", "high").clip(lowest, 1))
    return means.rename({"low": f"{measure}_low", "high": f"{measure}_high"})


def panels_of_judged(table: pl.DataFrame) -> list[charts.Panel]:
    """Shows each case's trait beside its fluency."""
    drawn = []
    for measure in ("trait", "fluency"):
        means = table.select(pl.col("^case$"), measure, low=f"{measure}_low", high=f"{measure}_high")
        drawn += panels.of_means(means, by=[])
    return drawn
