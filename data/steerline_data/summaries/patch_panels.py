"""The panels of a patch: its effects over the grid and, where they are estimated, how good the estimates are."""

import polars as pl
from matplotlib.axes import Axes

from steerline_data.sites import KV_SITES
from steerline_data.summaries import charts
from steerline_data.summaries.agreement import Agreement, has_estimates
from steerline_data.summaries.charts import BLUE, MapRows, Panel
from steerline_data.summaries.head_panels import HEAD_NAME

_MOST_NEURONS = 30
_MOST_HEADS = 24  # as the rows of a map by token
_TOKENS = "the first prompt's token, and its place"


def of_patch(table: pl.DataFrame) -> list[Panel]:
    # `by` may have named an axis that the grid lacks.
    lacking = [axis for axis in ("layer", "head", "token") if axis in table.columns and table[axis].is_null().all()]
    panels = [_effects(table.drop(lacking))]
    if has_estimates(table) and table["exact"].any():
        panels.append(_estimated_against_exact(table))
    return panels


def _effects(table: pl.DataFrame) -> Panel:
    """Shows a heat map where heads or tokens were patched one by one, and otherwise a line by layer, or dots."""
    measure = f"{table['site'][0]}: share of the way from prompt to source"
    if "neuron" in table.columns:
        return _top_neurons(table, measure)
    if "token" in table.columns and "head" in table.columns:
        return _heads_by_token(table, measure)
    if "token" in table.columns:
        rows = MapRows(table["cell"], "set of heads") if "cell" in table.columns else None
        return charts.heat_map(table, _token_name(table), _TOKENS, "effect", measure, rows=rows)
    if "head" in table.columns:
        kind = "key-value head" if table["site"][0] in KV_SITES else "head"
        return charts.heat_map(table, pl.col("head").cast(pl.String), kind, "effect", measure)
    if "layer" in table.columns:
        return charts.lines(table, "layer", "effect", measure)
    names = list(table["cell"]) if "cell" in table.columns else ["patched"]
    return charts.dots(table, names, "effect", measure)


def _token_name(table: pl.DataFrame) -> pl.Expr:
    places = [pl.col(column).cast(pl.String) for column in ("span", "position") if column in table.columns]
    return pl.format("{} {}", "token", pl.coalesce(places))


def _top_neurons(table: pl.DataFrame, measure: str) -> Panel:
    top = table.sort(pl.col("effect").abs(), descending=True, nulls_last=True, maintain_order=True).head(_MOST_NEURONS)
    parts = [pl.format(f"{axis} {{}}", axis) for axis in ("layer", "neuron") if axis in table.columns]
    if "token" in table.columns:
        parts.append(_token_name(table))
    names = top.select(pl.concat_str(parts, separator=", ")).to_series()
    if len(top) < len(table):
        measure += f"\n(the {len(top)} largest of {len(table):,})"
    return charts.dots(top, list(names), "effect", measure)


def _heads_by_token(table: pl.DataFrame, measure: str) -> Panel:
    """Draws a row for each head or, of too many, for those whose largest effect is largest."""
    has_layers = "layer" in table.columns
    named = table.with_columns(_head=HEAD_NAME if has_layers else pl.col("head").cast(pl.String))
    peaks = named.group_by("_head", maintain_order=True).agg(peak=pl.col("effect").abs().max())
    top = peaks.sort("peak", descending=True, nulls_last=True, maintain_order=True).head(_MOST_HEADS)
    shown = named.join(top, "_head", how="semi", maintain_order="left")
    title = "layer.head" if has_layers else "head"
    if len(top) < len(peaks):
        title += f" (the {len(top)} with the largest effects, of {len(peaks)})"
    return charts.heat_map(shown, _token_name(table), _TOKENS, "effect", measure, rows=MapRows(shown["_head"], title))


def _estimated_against_exact(table: pl.DataFrame) -> Panel:
    """Draws each verified point. One whose estimate was right lies on the diagonal."""
    verified = table.filter("exact")

    def draw(axes: Axes) -> None:
        axes.scatter(charts.floats(verified, "effect"), charts.floats(verified, "estimated_effect"), c=BLUE, s=14)
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.6)
        axes.set(xlabel="exact effect", ylabel="estimated effect", box_aspect=1)
        axes.set_aspect("equal", adjustable="datalim")
        charts.caption(axes, str(Agreement.of(table)))

    return Panel(draw, width=4.2)
