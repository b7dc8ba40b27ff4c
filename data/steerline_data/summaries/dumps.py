"""The summaries of states, and of what is read from them. estimates.py explains `_amount` and `_weight`."""

import numpy as np
import polars as pl

from steerline_data.summaries.estimates import distinct, estimate, has_columns

_TOP_FEATURES = 20
# The state at position 0 is about 100 times as long as the others. It would be the whole of a mean, and its features
# the top ones of any text. A pooled state has no position, and counts.
_IS_PAST_POSITION_0 = pl.col("position").ne_missing(0)


def of_states(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each layer's mean norm."""
    norm = pl.col("activation").map_batches(_norms, return_dtype=pl.Float32, is_elementwise=True)
    return _mean_over_states(frame, [*by, "layer"], norm, "norm")


def of_projections(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each vector's mean projection at each layer."""
    return _mean_over_states(frame, [*by, "vector", "layer"], pl.col("projection"), "projection")


def of_lens(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each layer's commonest top token or, for the lens of vectors, the tokens as they are."""
    is_of_vectors = has_columns(frame, "top_logits")
    if is_of_vectors:
        return frame.select(*distinct(*by, "vector", "layer"), "top_tokens").collect()
    top_token = pl.col("top_tokens").list.first()
    # `mode` gives ties in any order, so the one that comes first in the table is taken.
    commonest = top_token.filter(top_token.is_in(top_token.mode().implode())).first()
    summary = frame.group_by(distinct(*by, "layer"), maintain_order=True).agg(
        states=pl.len(),
        token=commonest,
        share=(top_token == commonest).mean(),
        top_probability=pl.col("top_logprobs").list.first().exp().mean(),
    )
    return summary.collect()


def of_features(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each group's features with the highest mean activation, without position 0."""
    # polars cannot group by nothing, so `_group` is a key that all rows share.
    states = frame.filter(_IS_PAST_POSITION_0).with_columns(_group=pl.lit(0))
    keys = ["_group", *by]
    groups = states.group_by(keys).agg(_states=pl.len(), variance_explained=_variance_explained(frame))

    active = states.select(*keys, feature="features", _activation="activations")
    active = active.explode("feature", "_activation").drop_nulls("feature")  # a row for each state and active feature
    activation = pl.col("_activation")
    features = active.group_by(*keys, "feature").agg(_count=pl.len(), _sum=activation.sum(), max=activation.max())
    features = features.join(groups, keys, nulls_equal=True).with_columns(
        mean=pl.col("_sum") / pl.col("_states"),
        share=pl.col("_count") / pl.col("_states"),
    )

    rank_in_group = pl.int_range(pl.len()).over(keys)
    top = features.sort(*keys, -pl.col("mean"), "feature").filter(rank_in_group < _TOP_FEATURES)
    return top.select(*by, "feature", "mean", "max", "share", "variance_explained").collect()


def _variance_explained(frame: pl.LazyFrame) -> pl.Expr:
    if not has_columns(frame, "squared_error"):  # a dump has it from format 3 on
        return pl.lit(None, pl.Float64)
    error = pl.col("squared_error").cast(pl.Float64).sum()
    deviation = pl.col("squared_deviation").cast(pl.Float64).sum()
    return 1 - error / deviation


def _mean_over_states(frame: pl.LazyFrame, keys: list[str], value: pl.Expr, name: str) -> pl.DataFrame:
    """Estimates the mean of `value`. Position 0 is left out, unless it is all there is or the keys set it apart."""
    columns = ["row", *keys]
    if has_columns(frame, "position"):
        columns.append("position")
    states = frame.select(*distinct(*columns), _amount=value.cast(pl.Float64))
    if "position" in columns and "position" not in keys:
        states = states.filter(_IS_PAST_POSITION_0 | ~_IS_PAST_POSITION_0.any())
    by_prompt = states.group_by(*distinct("row", *keys), maintain_order=True)
    prompts = by_prompt.agg(pl.col("_amount").sum(), _weight=pl.len())
    return estimate(prompts.collect(engine="streaming"), keys, name)


def _norms(activations: pl.Series) -> pl.Series:
    """Takes [states, width], and returns [states]."""
    if activations.is_empty():
        return pl.Series([], dtype=pl.Float32)
    return pl.Series(np.linalg.norm(activations.to_numpy(), axis=1), dtype=pl.Float32)
