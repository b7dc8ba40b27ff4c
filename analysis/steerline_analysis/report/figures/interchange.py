"""Figures of the interchange. Each factor's sentence has panels of its own."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from steerline_analysis.phases.interchange import WAYS
from steerline_analysis.report.figures.canvas import GUIDE, Styles, curve, layer_axis, legend, panels, zero_line

_SHARE = "share of the sentence's effect"
_RIVAL_COLOURS = {"state": "#444444", "placebo": "#999999", "random": "#cccccc"}


def share_by_layer(table: pl.DataFrame, styles: Styles) -> Figure:
    """Draws the screen: each factor's own direction under its ceiling. A ring marks the held-out share."""
    on_rating = table.filter(kind="target")
    by_factor = on_rating.partition_by("factor", as_dict=True)
    figure, axes = panels(len(by_factor), 3.0, sharey=True)
    for panel, ((factor,), rows) in zip(axes, by_factor.items(), strict=True):
        assert isinstance(factor, str)
        ceiling = rows.filter(half="choose", role="state")
        held_out = rows.filter(half="test", role="own")
        panel.axhline(1, color=GUIDE, linestyle=":", linewidth=1, label="the real sentence")
        panel.plot(ceiling["layer"], ceiling["share"], "--", color=GUIDE, label="ceiling: its whole state")
        curve(panel, rows.filter(half="choose", role="own"), "share", f"{factor}'s direction", styles[factor])
        panel.vlines(held_out["layer"], held_out["low"].to_numpy(), held_out["high"].to_numpy(), color="black")
        panel.plot(held_out["layer"], held_out["share"], "o", color="black", mfc="white", ms=8, label="held out")
        panel.set(title=f"the sentence about {factor}", xlim=(0, ceiling["layer"].to_numpy().max() + 1))
        _say_if_empty(panel, ceiling)
        layer_axis(panel)
        zero_line(panel)
    axes[0].set_ylabel(_SHARE)
    legend(figure, axes)
    return figure


def shares_at_best_layer(table: pl.DataFrame, bound: float, styles: Styles) -> Figure:
    """Draws every direction's share of the rating on the held-out families, pushed up and pushed down."""
    by_factor = table.filter(half="test", kind="target").partition_by("factor", as_dict=True)
    directions = max(len(rows) for rows in by_factor.values())
    figure, axes = panels(len(by_factor) * len(WAYS), 0.8 + 0.22 * directions, columns=len(WAYS), sharex=True)
    unused_panels = iter(axes)
    for rows in by_factor.values():
        for way in WAYS:
            _shares_one_way(next(unused_panels), rows, way, bound, styles)
    return figure


def _shares_one_way(panel: Axes, rows: pl.DataFrame, way: str, bound: float, styles: Styles) -> None:
    """Draws the directions that were pushed on one factor's sentence, with a dotted line at the `bound`."""
    one_way = rows.with_columns(share=way, low=f"{way}_low", high=f"{way}_high")
    labels = ["whole state" if role == "state" else concept for concept, role in rows["concept", "role"].rows()]
    _bars(panel, one_way, labels, styles)
    _say_if_empty(panel, one_way)
    panel.axvline(bound, color=GUIDE, linestyle=":", linewidth=1)
    panel.set_title(f"{rows['factor'][0]}: {way}, at layer {rows['layer'][0]}")


def separation(table: pl.DataFrame, styles: Styles) -> Figure:
    """Draws each factor's direction on each factor's sentence: its share of the rating, and of that factor's answer."""
    of_factors = table.filter(pl.col("role").is_in(["own", "factor"]), half="test")
    on_own_question = (pl.col("kind") == "factor") & (pl.col("question") == pl.col("factor"))
    shown = of_factors.filter((pl.col("kind") == "target") | on_own_question)
    by_factor = shown.partition_by("factor", as_dict=True)
    figure, axes = panels(len(by_factor), 0.6 + 0.9 * len(by_factor), columns=2, sharex=True)
    for panel, ((factor,), rows) in zip(axes, by_factor.items(), strict=True):
        labels = [f"{concept} pushed,\n{question} asked" for concept, question in rows["concept", "question"].rows()]
        _bars(panel, rows, labels, styles)
        for place in rows["share"].is_null().arg_true():
            panel.text(0, place, " no share", va="center", color=GUIDE)
        panel.set_title(f"the sentence about {factor}")
    return figure


def _bars(panel: Axes, rows: pl.DataFrame, labels: Sequence[str], styles: Styles) -> None:
    places = np.arange(len(rows))
    colours = []
    for concept, role in rows["concept", "role"].iter_rows():
        factor, _, _purified = concept.partition(".")
        colours.append(_RIVAL_COLOURS.get(role) or styles[factor]["color"])
    panel.barh(places, rows["share"].to_numpy(), 0.6, color=colours)
    panel.hlines(places, rows["low"].to_numpy(), rows["high"].to_numpy(), color="black", linewidth=1)
    panel.axvline(0, color=GUIDE, linewidth=0.7)
    panel.set_yticks(places, labels)
    panel.set(xlabel=_SHARE, ylim=(len(rows) - 0.5, -0.5))
    panel.use_sticky_edges = False


def _say_if_empty(panel: Axes, rows: pl.DataFrame) -> None:
    if rows["share"].count() == 0:
        note = "No share: in these families the sentence\nis not shown to move the answer enough."
        backing = {"facecolor": "white", "edgecolor": "none"}
        panel.text(0.5, 0.8, note, transform=panel.transAxes, ha="center", va="center", color=GUIDE, bbox=backing)
