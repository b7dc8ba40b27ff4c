"""The summaries of what heads attend to, and of what they add. estimates.py explains `_amount` and `_weight`."""

import polars as pl

from steerline_data.summaries.estimates import distinct, estimate

_WEIGHTS = pl.col("weights")


def of_attention_to_keys(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each head's mean weight on the keys, over the tokens that attend."""
    keys = distinct(*by, "layer", "head")
    by_prompt = frame.group_by(distinct("row", *keys), maintain_order=True)
    prompts = by_prompt.agg(_amount=pl.col("weight").cast(pl.Float64).sum(), _weight=pl.len())
    return estimate(prompts.collect(engine="streaming"), keys, "weight")


def of_patterns(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each head's most attended token, and its mean weights on three places that tell a head's kind."""
    keys = distinct(*by, "layer", "head")
    rows = _without_weights(frame, keys)
    places = ["on_first", "on_previous", "on_itself"]
    by_prompt = rows.group_by(distinct("row", *keys), maintain_order=True)
    prompts = by_prompt.agg(pl.col("_amount", *places).sum(), _weight=pl.len())
    means = pl.col(places).sum() / pl.col("_weight").sum()
    summary = estimate(prompts, keys, "top_weight", means)

    by_top = rows.group_by(*keys, "top_position", maintain_order=True).agg(pl.col("top_token").first(), _count=pl.len())
    commonest = by_top.sort("_count", descending=True, maintain_order=True).unique(keys, keep="first")
    summary = summary.join(commonest, keys, how="left", nulls_equal=True, maintain_order="left")
    return summary.select(*keys, "prompts", "top_weight", "low", "high", "top_position", "top_token", *places)


def _without_weights(frame: pl.LazyFrame, keys: list[str]) -> pl.DataFrame:
    """Returns the rows with what a summary needs of their weights. `_amount` is the weight at `top_position`.

    Position 0 can attend only to itself, so its rows are left out, unless they are all there is.
    """
    rows = frame.select(
        *distinct("row", "position", "top_position", "top_token", *keys),
        _amount=_WEIGHTS.list.get(pl.col("top_position")).cast(pl.Float64),
        on_first=_WEIGHTS.list.first().cast(pl.Float64),
        on_previous=_WEIGHTS.list.get(-2, null_on_oob=True).cast(pl.Float64),
        on_itself=_WEIGHTS.list.last().cast(pl.Float64),
    )
    is_past_position_0 = pl.col("position") > 0
    return rows.collect(engine="streaming").filter(is_past_position_0 | ~is_past_position_0.any())


def of_logit_attribution(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each part's mean effect. The means of a whole table sum to the mean difference of logits."""
    keys = distinct(*by, "site", "layer", "head")
    parts = frame.select(*distinct("row", *keys), _amount="effect").collect()
    # Only a steered prompt has a row for its steers. The others count as 0 there, or the means would not sum.
    of_steers = parts.filter(site="steers")
    if not of_steers.is_empty():
        unsteered = parts.unique("row", keep="first", maintain_order=True).join(of_steers, "row", how="anti")
        nothing = unsteered.drop("layer", "head").with_columns(site=pl.lit("steers"), _amount=0.0)
        parts = pl.concat([parts, nothing], how="diagonal")
    return estimate(parts.with_columns(_weight=1.0), keys, "effect")
