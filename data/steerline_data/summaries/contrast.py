"""How far each case of a loss favours the wanted texts over the others. estimates.py explains `_amount`, `_weight`."""

import polars as pl
from scipy import stats

from steerline_data.errors import SteerlineError
from steerline_data.schemas import TOKEN_LOSS
from steerline_data.summaries import noise
from steerline_data.summaries.estimates import distinct, estimate


def check_contrast(frame: pl.LazyFrame, column: str, by: list[str]) -> None:
    """Refuses a column that does not put each text on one of two sides."""
    schema = frame.collect_schema()
    if not isinstance(column, str) or column not in schema:
        raise SteerlineError(
            f"there is no column {column!r:.60} to contrast; keep it with --keep or labels=. "
            f"The columns are {', '.join(schema)}"
        )
    if column in TOKEN_LOSS.names or schema[column] != pl.Boolean:
        raise SteerlineError(
            f"a contrast needs a kept column that is true for the wanted texts and false for the others, and "
            f"{column!r} is the table's own or holds other values; write JSON's true and false, without quotes, in a "
            ".jsonl file, or give labels= a list of booleans"
        )
    if column in by:
        raise SteerlineError(f"a contrast needs both sides in each group, so do not also group by {column!r}")
    sides = frame.select("row", side=column).unique().collect()
    unclear = sides.filter(pl.col("side").is_null() | pl.col("row").is_duplicated())
    if not unclear.is_empty():
        raise SteerlineError(
            f"row {unclear['row'].min()!r} has no value in {column!r}, or both; each text must be true or false"
        )


def estimate_contrast(texts: pl.DataFrame, keys: list[str], column: str, *more: pl.Expr) -> pl.DataFrame:
    """Does as `estimate`, where the `effect` is the other texts' rise in nll less that of the wanted texts.

    A text's `_amount` is its rise summed over its tokens, and `column` is true if it is wanted. A group that has only
    one side has no effect.
    """
    keys = distinct(*keys)
    margins = _margins(texts, keys, column)
    if not margins["_has_both"].any():
        raise _one_sided(texts[column], column)
    # Each text is scaled so that the mean over all of a group's tokens is the difference of its two sides' means. The
    # pushes are scaled alike, so the noise is that of the difference: what moves both sides alike cancels in it.
    tokens = pl.col("_weight").cast(pl.Float64)
    sign = pl.when(column).then(-1.0).otherwise(1.0)
    factor = sign * tokens.sum().over(keys) / tokens.sum().over(*keys, column)
    signed = noise.scaled(texts.with_columns(pl.col("_amount") * factor), factor)
    summary = estimate(signed, keys, "effect", *more)

    summary = summary.join(margins, keys, how="left", nulls_equal=True, maintain_order="left")
    summary = summary.with_columns(low=pl.col("effect") - pl.col("_margin"), high=pl.col("effect") + pl.col("_margin"))
    of_the_effect = [name for name in ("effect", "noise", "within_noise") if name in summary.columns]
    return summary.with_columns(pl.when("_has_both").then(pl.col(of_the_effect))).drop("_has_both", "_margin")


def _margins(texts: pl.DataFrame, keys: list[str], column: str) -> pl.DataFrame:
    """Returns whether each group `_has_both` sides, and the `_margin` of its 95% interval: half of its width.

    This is Welch's interval, which it equals if each side's texts have one length. Where they do not, a long text
    pulls the mean towards itself, so its squared residual is too small by the factor `1 - share` (the correction HC2),
    and the side counts as fewer texts (Kish's effective size). Without these two, the interval is too narrow.
    """
    tokens = pl.col("_weight").cast(pl.Float64)
    share = tokens / tokens.sum()
    residual = pl.col("_amount") / tokens - pl.col("_amount").sum() / tokens.sum()
    sides = texts.group_by(*keys, column).agg(
        _texts=pl.len(),
        _variance=((share * residual).pow(2) / (1 - share)).sum(),  # of the side's mean
        _freedom=1 / share.pow(2).sum() - 1,
    )
    variance = pl.col("_variance")
    groups = sides.group_by(keys).agg(
        _has_both=pl.len() == 2,
        _has_interval=(pl.col("_texts") > 1).sum() == 2,
        _error=variance.sum().sqrt(),
        _freedom=variance.sum().pow(2) / (variance.pow(2) / pl.col("_freedom")).sum(),  # by Satterthwaite
    )
    quantile = pl.Series(stats.t.ppf(noise.UPPER_QUANTILE, groups["_freedom"].to_numpy()))
    # Without any spread, as in the baseline, the degrees of freedom are 0/0.
    margin = pl.when(pl.col("_error") == 0).then(0.0).otherwise(pl.col("_error") * quantile)
    return groups.select(*keys, "_has_both", _margin=pl.when("_has_interval").then(margin))


def _one_sided(sides: pl.Series, column: str) -> SteerlineError:
    if sides.any() and not sides.all():
        return SteerlineError(f"no group has texts of both sides of {column!r}; group by another column, or by none")
    lacking = "false" if sides.any() else "true"
    return SteerlineError(
        f"a contrast needs wanted texts and others, and no text with a token to predict is {lacking} in {column!r}"
    )
