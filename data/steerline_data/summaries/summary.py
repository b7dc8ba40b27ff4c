"""One row for each case, cell or layer of a table. docs/summaries.md defines the columns."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from scipy import stats

from steerline_data.errors import SteerlineError
from steerline_data.schemas import PUSH_EFFECTS, PUSH_EXPECTED
from steerline_data.summaries import noise

Kind = Literal["patch", "sweep", "score", "loss", "generate", "states", "projections", "lens", "features", "probe"]
By = str | Sequence[str] | None
_CASE = ["case", "vector", "site", "layer", "op", "alpha"]
_ENDINGS = ("stop", "length", "monitor")
_TOP_FEATURES = 20
_col = pl.col


class Summary(NamedTuple):
    kind: Kind
    table: pl.DataFrame
    by: list[str]


def summarise(table: pl.DataFrame | pl.LazyFrame, by: By = None) -> Summary:
    """Knows a table by its columns, so it may have been filtered or joined."""
    frame, groups = table.lazy(), [by] if isinstance(by, str) else list(by or ())
    schema = frame.collect_schema()
    if missing := [name for name in groups if name not in schema]:
        raise SteerlineError(f"there is no column {missing[0]!r} to group by; the columns are {', '.join(schema)}")
    if nested := [name for name in groups if schema[name].is_nested()]:
        raise SteerlineError(f"column {nested[0]!r} holds lists or objects, and cannot be grouped by")
    for kind, columns, summary in _KINDS:
        if schema.keys() >= set(columns.split()):
            try:
                found = summary(frame, groups)
            except (pl.exceptions.DuplicateError, pl.exceptions.ColumnNotFoundError) as error:
                cause = str(error).partition("\n")[0]
                raise SteerlineError(f"cannot summarise this {kind} table by {groups}: {cause}") from None
            if found.is_empty():
                raise SteerlineError("the table has no rows to summarise")
            return Summary(kind, found, groups)
    raise SteerlineError(f"this is none of Steerline's tables; its columns are {', '.join(schema)}")


def _score(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    rows = _measured(frame, by).with_columns(_x=_col("_value"), _weight=1.0)
    return _estimate(rows, [*by, "measure"], "mean", _col("mass").mean())


def _sweep(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    if "kl" not in frame.collect_schema():  # of format 1
        name = pl.format("{} layer={} alpha={}", "vector", "layer", "alpha")
        frame = frame.with_columns(case=name, site=pl.lit(None, pl.String), kl=pl.lit(None, pl.Float64))
    rows = _measured(frame, [*by, *_CASE, "kl", *noise.stored_columns(frame)])
    rows = _beside(rows, _col("case").is_null(), "_baseline")
    rows = rows.with_columns(_x=_col("_value") - _col("_baseline"), _weight=1.0)
    means = _col("_value").mean().alias("mean"), _col("kl", "mass").mean()
    return _estimate(rows, [*by, *_CASE, "measure"], "effect", *means)


def _loss(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    keys = list(dict.fromkeys([*by, *_CASE]))
    per_token = "greedy" in frame.collect_schema()
    frame = frame.drop_nulls("logprob" if per_token else "nll")  # of a text that has no token to predict
    frame = noise.spread_pushes(frame, PUSH_EFFECTS)
    if per_token:
        texts = frame.group_by(*dict.fromkeys(["row", *keys]), maintain_order=True)
        frame = texts.agg(_col("kl", *noise.spread_columns(frame)).mean(), tokens=pl.len(), nll=-_col("logprob").mean())
    on = ["row", *(name for name in by if name in ("position", "token_id"))]
    rows = _beside(frame.with_columns(_value="nll").collect(), _col("case").is_null(), "_baseline", on)
    rows = rows.with_columns(_x=(_col("nll") - _col("_baseline")) * _col("tokens"), _weight="tokens")
    rows = noise.scaled(rows, _col("tokens"))
    total = _col("tokens").cast(pl.Int64).sum()
    means = [pl.when(_col(n).is_not_null().all()).then(_col(n).dot("tokens") / total).alias(n) for n in ("nll", "kl")]
    return _estimate(rows, keys, "effect", total, *means)


def _patch(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    others = _col("logprobs").list.slice(1).list.eval(pl.element().exp()).list.sum()
    log_odds = _col("logprobs").list.first() - pl.when(_col("logprobs").list.len() > 1).then(others.log()).otherwise(0)
    rows = frame.with_columns(_value=log_odds).collect()
    rows = _beside(_beside(rows, _col("run") == "prompt", "_prompt"), _col("run") == "source", "_source")
    change, gap = _col("_value") - _col("_prompt"), _col("_source") - _col("_prompt")
    # Each pair is turned to face one way, or pairs whose answers are swapped would cancel.
    rows = rows.filter(_col("run") == "patched").with_columns(_change=change, _x=change * gap.sign(), _weight=gap.abs())
    rows = noise.scaled(noise.spread_pushes(rows, PUSH_EFFECTS), gap.sign())
    rows = rows.with_columns(position=pl.when(_col("span").is_null()).then("position"))
    axes = [name for name in ("layer", "head", "position", "span") if rows[name].is_not_null().any()]
    token = [_col("token").first()] if rows["token"].is_not_null().any() else []
    return _estimate(rows, [*by, "site", *axes], "effect", *token, _col("_change").mean().alias("change"))


def _generate(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    keys = [*by, *(_CASE if frame.collect_schema().keys() >= set(_CASE) else ())]
    endings = [(_col("finish_reason") == reason).alias(reason) for reason in _ENDINGS]
    rows = frame.with_columns(*endings, _x=_col("token_ids").list.len(), _weight=1.0)
    if frame.collect_schema().keys() >= {"row", "sample"}:  # one prompt's samples are not independent of each other
        prompts = rows.group_by(*dict.fromkeys(["row", *keys]), maintain_order=True)
        rows = prompts.agg(_col("_x", "_weight").sum(), _col(*_ENDINGS).mean(), _col("text").first())
    return _estimate(rows.collect(), keys, "tokens", _col(*_ENDINGS).mean(), _col("text").first().alias("first_text"))


def _states(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    norm = _col("activation").map_batches(_norms, return_dtype=pl.Float32, is_elementwise=True)
    return _by_prompt(frame, [*by, "layer"], norm, "norm")


def _projections(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    return _by_prompt(frame, [*by, "vector", "layer"], _col("projection"), "projection")


def _lens(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    if "top_logits" in frame.collect_schema():
        return frame.select(*dict.fromkeys([*by, "vector", "layer"]), "top_tokens").collect()
    keys, top = list(dict.fromkeys([*by, "layer"])), _col("top_tokens").list.first()
    commonest = top.filter(top.is_in(top.mode().implode())).first()
    return (
        frame.group_by(keys, maintain_order=True)
        .agg(
            states=pl.len(),
            token=commonest,
            share=(top == commonest).mean(),
            top_probability=_col("top_logprobs").list.first().exp().mean(),
        )
        .collect()
    )


def _features(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Position 0 is left out: its state is huge, and its features would be the top ones of any text."""
    later = frame.filter(_col("position").ne_missing(0)).with_columns(_group=pl.lit(0))
    keys = ["_group", *by]
    active = later.select(*keys, feature="features", _x="activations").explode("feature", "_x").drop_nulls("feature")
    each = active.group_by(*keys, "feature").agg(_count=pl.len(), _sum=_col("_x").sum(), max=_col("_x").max())
    explained = pl.lit(None, pl.Float64)  # before format 3, a dump did not measure it
    if "squared_error" in frame.collect_schema():
        explained = 1 - _col("squared_error").cast(pl.Float64).sum() / _col("squared_deviation").cast(pl.Float64).sum()
    totals = later.group_by(keys).agg(_states=pl.len(), variance_explained=explained)
    each = each.join(totals, keys, nulls_equal=True)
    each = each.with_columns(mean=_col("_sum") / _col("_states"), share=_col("_count") / _col("_states"))
    ranked = each.sort(*keys, -_col("mean"), "feature").filter(pl.int_range(pl.len()).over(keys) < _TOP_FEATURES)
    return ranked.select(*by, "feature", "mean", "max", "share", "variance_explained").collect()


def _measured(frame: pl.LazyFrame, columns: list[str]) -> pl.DataFrame:
    """A lone choice's `probs` and `expected` never move, so its measure is its probability among all tokens."""
    several = _col("probs").list.len() > 1
    first = pl.when(several).then(_col("probs").list.first()).otherwise("mass")
    frame = frame.with_columns(expected=pl.when(several).then("expected"))
    rows = frame.select(*dict.fromkeys(["row", *columns, "mass", "expected"]), _first=first).collect()
    valued = rows["expected"].is_not_null().all()
    measure = pl.lit("expected" if valued else "first choice's probability")
    rows = rows.with_columns(_value=_col("expected" if valued else "_first"), measure=measure)
    return noise.spread_pushes(rows, PUSH_EXPECTED if valued else PUSH_EFFECTS)


def _beside(rows: pl.DataFrame, chosen: pl.Expr, name: str, on: Sequence[str] = ("row",)) -> pl.DataFrame:
    """Gives every row the `_value` of its prompt's chosen row."""
    theirs = rows.filter(chosen).select(*on, _col("_value").alias(name))
    if theirs.select(on).is_duplicated().any():
        raise SteerlineError("the table has several results for one `row`; summarise each job's table by itself")
    joined = rows.join(theirs, list(on), how="left", maintain_order="left")
    if joined[name].is_null().any():
        raise SteerlineError(f"an effect needs each prompt's {name[1:]} row; keep those when you filter the table")
    return joined


def _by_prompt(frame: pl.LazyFrame, keys: list[str], value: pl.Expr, name: str) -> pl.DataFrame:
    by_token = ["position"] if "position" in frame.collect_schema() else []
    each = frame.select(*dict.fromkeys(["row", *keys, *by_token]), _x=value.cast(pl.Float64))
    if by_token and "position" not in keys:
        # The state at position 0 is about 100 times as long as the others, and would be the mean.
        elsewhere = _col("position").ne_missing(0)
        each = each.filter(elsewhere | ~elsewhere.any())
    prompts = each.group_by(*dict.fromkeys(["row", *keys]), maintain_order=True).agg(_col("_x").sum(), _weight=pl.len())
    return _estimate(prompts.collect(engine="streaming"), keys, name)


def _estimate(rows: pl.DataFrame, keys: list[str], name: str, *more: pl.Expr) -> pl.DataFrame:
    """sum(_x) / sum(_weight) over prompts, with its 95% interval: for equal weights, the usual t interval of a mean."""
    count, weight = pl.len(), _col("_weight").cast(pl.Float64)
    ratio = _col("_x").sum() / weight.sum()
    error = ((_col("_x") - ratio * weight).pow(2).sum() * count / (count - 1)).sqrt() / weight.sum()
    groups = rows.with_columns(_group=pl.lit(0)).group_by(*dict.fromkeys(["_group", *keys]), maintain_order=True)
    estimate = count.alias("prompts"), ratio.alias(name), error.alias("low"), error.alias("high")
    found = noise.with_bounds(groups.agg(*estimate, *more, *noise.sums(rows)))
    margin = _col("low") * pl.Series(stats.t.ppf(0.975, found["prompts"].to_numpy() - 1.0))
    found = found.with_columns(low=_col(name) - margin, high=_col(name) + margin).drop("_group")
    return found.with_columns(_col(name, "low", "high").fill_nan(None))


def _norms(activations: pl.Series) -> pl.Series:
    return pl.Series(np.linalg.norm(activations.to_numpy(), axis=1) if len(activations) else [], dtype=pl.Float32)


_KINDS: list[tuple[Kind, str, Callable[[pl.LazyFrame, list[str]], pl.DataFrame]]] = [
    ("patch", "row run site layer head position span token logprobs", _patch),
    ("sweep", "row vector layer op alpha probs", _sweep),
    ("score", "row probs mass expected", _score),
    ("loss", "row case tokens nll", _loss),
    ("loss", "row case logprob greedy", _loss),
    ("generate", "text token_ids finish_reason", _generate),
    ("states", "row layer activation", _states),
    ("projections", "row layer vector projection", _projections),
    ("lens", "layer top_tokens", _lens),
    ("features", "position features activations", _features),
    ("probe", "layer metric score", lambda frame, _: frame.collect()),
]
