"""The summaries of scores, sweeps, losses and generations. estimates.py explains `_amount` and `_weight`."""

import polars as pl

from steerline_data.errors import SteerlineError
from steerline_data.schemas import PUSH_EFFECTS, PUSH_EXPECTED
from steerline_data.summaries import noise
from steerline_data.summaries.contrast import estimate_contrast
from steerline_data.summaries.estimates import distinct, estimate, has_columns, with_value_of

_CASE_COLUMNS = ["case", "vector", "site", "layer", "op", "alpha"]
_FINISH_REASONS = ("stop", "length", "monitor")
_IS_BASELINE = pl.col("case").is_null()


def of_scores(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each group's mean of the measure."""
    prompts = _measured(frame, by).with_columns(_amount="_value", _weight=1.0)
    return estimate(prompts, [*by, "measure"], "mean", pl.col("mass").mean())


def of_sweep(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each case's mean change in the measure from each prompt's baseline."""
    if not has_columns(frame, "kl"):  # a table of format 1 lacks these three columns
        case = pl.format("{} layer={} alpha={}", "vector", "layer", "alpha")
        frame = frame.with_columns(case=case, site=pl.lit(None, pl.String), kl=pl.lit(None, pl.Float64))
    prompts = _measured(frame, [*by, *_CASE_COLUMNS, "kl", *noise.stored_columns(frame)])
    prompts = with_value_of("baseline", _IS_BASELINE, prompts)
    prompts = prompts.with_columns(_amount=pl.col("_value") - pl.col("_baseline"), _weight=1.0)
    means = [pl.col("_value").mean().alias("mean"), pl.col("kl", "mass").mean()]
    return estimate(prompts, [*by, *_CASE_COLUMNS, "measure"], "effect", *means)


def _measured(frame: pl.LazyFrame, columns: list[str]) -> pl.DataFrame:
    """Returns `columns` with each row's measure as `_value`, and the measure's name as `measure`.

    The measure is `expected` if every row has one, and otherwise the first choice's probability. A lone choice's
    `probs` and `expected` never move, so its measure is its probability among all tokens.
    """
    has_several_choices = pl.col("probs").list.len() > 1
    first_probability = pl.when(has_several_choices).then(pl.col("probs").list.first()).otherwise("mass")
    frame = frame.with_columns(expected=pl.when(has_several_choices).then("expected"))
    rows = frame.select(*distinct("row", *columns, "mass", "expected"), _value=first_probability).collect()
    if rows["expected"].is_not_null().all():
        rows = rows.with_columns(_value="expected", measure=pl.lit("expected"))
        return noise.spread_pushes(rows, PUSH_EXPECTED)
    rows = rows.with_columns(measure=pl.lit("first choice's probability"))
    return noise.spread_pushes(rows, PUSH_EFFECTS)


def of_text_losses(frame: pl.LazyFrame, by: list[str], contrast: str | None = None) -> pl.DataFrame:
    """Returns each case's change in the nll of a token, given a row for each text and case."""
    texts = frame.drop_nulls("nll")  # a text with no token to predict has none
    return _loss_by_case(noise.spread_pushes(texts, PUSH_EFFECTS), by, contrast, ["nll", "kl"])


def of_token_losses(frame: pl.LazyFrame, by: list[str], contrast: str | None = None) -> pl.DataFrame:
    """Returns what `of_text_losses` does and the share of `mispredicted` tokens, given a row for each token."""
    tokens = noise.spread_pushes(frame.drop_nulls("logprob"), PUSH_EFFECTS)
    if "position" in by:
        _check_tokens_line_up(tokens)
    side = [] if contrast is None else [contrast]
    texts = tokens.group_by(*distinct("row", *by, *side, *_CASE_COLUMNS), maintain_order=True).agg(
        pl.col("kl", *noise.spread_columns(tokens)).mean(),
        tokens=pl.len(),
        nll=-pl.col("logprob").mean(),
        mispredicted=pl.col("greedy").not_().mean(),
    )
    return _loss_by_case(texts, by, contrast, ["nll", "kl", "mispredicted"])


def _check_tokens_line_up(tokens: pl.LazyFrame) -> None:
    """Refuses a table in which the cases of one text have other tokens at one position."""
    by_position = tokens.group_by("row", "position").agg(pl.col("token_id").n_unique())
    if (by_position.collect()["token_id"] > 1).any():
        raise SteerlineError(
            "the cases have other positions than their baseline, as under a system prompt, so they cannot be compared "
            "token by token; filter such cases out"
        )


def _loss_by_case(texts: pl.LazyFrame, by: list[str], contrast: str | None, averaged: list[str]) -> pl.DataFrame:
    """Returns each case's effect, and the mean over its tokens of each of the columns `averaged`."""
    # Where `by` splits a text by its tokens, each piece has a baseline of its own.
    piece = ["row", *(column for column in by if column in ("position", "token_id"))]
    prompts = with_value_of("baseline", _IS_BASELINE, texts.with_columns(_value="nll").collect(), on=piece)
    tokens = pl.col("tokens")
    prompts = prompts.with_columns(_amount=(pl.col("nll") - pl.col("_baseline")) * tokens, _weight=tokens)
    prompts = noise.scaled(prompts, tokens)
    total_tokens = tokens.cast(pl.Int64).sum()

    def mean_over_tokens(column: str) -> pl.Expr:
        is_complete = pl.col(column).is_not_null().all()
        return pl.when(is_complete).then(pl.col(column).dot(tokens) / total_tokens).alias(column)

    keys = [*by, *_CASE_COLUMNS]
    means = [mean_over_tokens(column) for column in averaged]
    if contrast is None:
        return estimate(prompts, keys, "effect", total_tokens, *means)
    return estimate_contrast(prompts, keys, contrast, total_tokens, *means)


def of_generations(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns each case's mean length, the share of each finish reason, and its first text."""
    keys = list(by)
    if has_columns(frame, *_CASE_COLUMNS):
        keys += _CASE_COLUMNS
    finished = [(pl.col("finish_reason") == reason).alias(reason) for reason in _FINISH_REASONS]
    prompts = frame.with_columns(*finished, _amount=pl.col("token_ids").list.len(), _weight=1.0)
    shares = pl.col(*_FINISH_REASONS).mean()
    first_text = pl.col("text").first()
    if has_columns(frame, "row", "sample"):  # one prompt's samples are not independent of each other
        samples = prompts.group_by(*distinct("row", *keys), maintain_order=True)
        prompts = samples.agg(pl.col("_amount", "_weight").sum(), shares, first_text)
    return estimate(prompts.collect(), keys, "tokens", shares, first_text.alias("first_text"))
