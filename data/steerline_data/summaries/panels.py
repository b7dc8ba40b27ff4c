"""The panels that each kind of summary gets."""

import polars as pl

from steerline_data.summaries import charts
from steerline_data.summaries.charts import Panel
from steerline_data.summaries.effect_against_kl import effect_against_kl
from steerline_data.summaries.estimates import distinct

_WIDTH_WITH_A_LEGEND = 6.5  # in inches
_LONGEST_CONTRAST = 16  # characters of its column's name, on an axis
# A grid's layer or band, as text. The table has a band only in its case's name.
_LAYERS = pl.coalesce(pl.col("layer").cast(pl.String), pl.col("case").str.extract(r" layer=([0-9,-]+) alpha=\S+$"))


def is_grid(table: pl.DataFrame) -> bool:
    """Tells whether vector, layer or band, and alpha tell the cases apart, and some vector has several cases."""
    if "case" not in table.columns:
        return False
    cases = table.filter(pl.col("case").is_not_null()).unique("case").select("vector", _LAYERS, "alpha")
    points = cases.drop_nulls().unique()
    return len(points) == len(cases) and len(cases) > cases["vector"].n_unique()


def of_cases(table: pl.DataFrame, contrast: str | None) -> list[Panel]:
    """Shows a sweep or a loss: the cases' effects and, where KL was measured, their effects against it."""
    cases = table.filter(pl.col("case").is_not_null()).with_columns(layers=_LAYERS)
    if cases.is_empty():  # a loss with a baseline alone
        without_interval = table.with_columns(low=None, high=None)  # which is the effect's, and not the nll's
        return [charts.dots(without_interval, ["baseline"] * len(table), "nll", "nll, in nats a token")]
    is_sweep = "measure" in cases.columns
    measure = cases["measure"][0] if is_sweep else "nll, in nats a token"
    effect = f"change in {measure}"
    if contrast is not None:
        wanted = charts.label(contrast, _LONGEST_CONTRAST)
        effect = f"favour for {wanted!r} texts, in nats a token\n(the others' rise in nll, less theirs)"
    grid = is_grid(table)
    if not grid:
        panels = [charts.dots(cases, list(cases["case"]), "effect", effect)]
    elif cases["layer"].is_null().any():  # a band has no one place on an axis of layers
        panels = [charts.lines(_with_the_origin(cases), "alpha", "effect", effect, series=["layers"])]
    elif cases["layer"].n_unique() == 1:
        panels = [charts.lines(_with_the_origin(cases), "alpha", "effect", effect)]
    else:
        panels = [charts.lines(cases, "layer", "effect", effect, series=["alpha"])]
    if cases["kl"].is_not_null().any():
        kl = "KL of the one token after the prompt, in nats" if is_sweep else "KL from the baseline, in nats a token"
        panels.append(effect_against_kl(cases.drop_nulls("kl"), effect, kl, grid))
    return panels


def _with_the_origin(cases: pl.DataFrame) -> pl.DataFrame:
    """Adds the point at alpha 0 to cases that add a vector. A clamp or a replacement has an effect even there."""
    if set(cases["op"]) != {"add"}:
        return cases
    origins = cases.select("layers").unique().with_columns(alpha=0.0, effect=0.0, low=0.0, high=0.0)
    return pl.concat([cases, origins], how="diagonal")


def of_probe(table: pl.DataFrame) -> list[Panel]:
    """Shows a fit's held-out score against chance, by layer or by layer and head."""
    metric = table["metric"][0]
    measure = f"held-out {metric}"
    chance = 0.0 if metric == "r2" else 0.5
    if "head" in table.columns:
        return [charts.heat_map(table, pl.col("head").cast(pl.String), "head", "score", measure, centre=chance)]
    return [charts.lines(table, "layer", "score", measure, level=chance)]


def of_lens(table: pl.DataFrame) -> list[Panel]:
    """Shows the tokens that a vector promotes at each layer, or the states' commonest top token."""
    if "top_tokens" in table.columns:
        return [charts.token_rows(table)]
    names = [f"{token!r}, layer {layer}" for token, layer in table.select("token", "layer").rows()]
    return [charts.dots(table, names, "top_probability", "the top token's mean probability")]


def of_features(table: pl.DataFrame) -> list[Panel]:
    names = [f"feature {feature}" for feature in table["feature"]]
    return [charts.dots(table, names, "mean", "mean activation")]


def of_means(table: pl.DataFrame, by: list[str]) -> list[Panel]:
    """Shows scores, generations, states or projections, with all groups in one panel."""
    value = table.columns[table.columns.index("low") - 1]  # an estimate stands just before its interval
    measure = table["measure"][0] if "measure" in table.columns else f"mean {value}"
    if value in ("norm", "projection"):
        series = [column for column in distinct(*by, "vector") if column in table.columns and column != "layer"]
        panel = charts.lines(table, "layer", value, measure, series=series, level=None)
        return [panel._replace(width=_WIDTH_WITH_A_LEGEND)]
    return [charts.dots(table, _group_names(table, by), value, measure, level=None)]


def _group_names(table: pl.DataFrame, by: list[str]) -> list[str]:
    """Returns a name for each row of a summary, made of the values that it is grouped by."""
    keys = [column for column in distinct(*by, "case") if column in table.columns]
    if not keys:
        return ["all"]
    names = []
    for group in table.select(keys).iter_rows(named=True):
        if "case" in group and group["case"] is None:
            group["case"] = "baseline"
        names.append(", ".join(map(str, group.values())))
    return names
