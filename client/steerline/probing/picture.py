"""The picture of what `evaluate` returned: each set's scores by layer, beside the probe's held-out ones."""

import os
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from steerline_data.errors import SteerlineError
from steerline_data.summaries import charts
from steerline_data.summaries.charts import Panel, floats, label
from steerline_data.summaries.plot import NotebookFigure, save_figure, styled

MEASURES = {"auroc": "AUROC", "balanced_accuracy": "balanced accuracy", "r2": "R²"}  # by their columns
_HELD_OUT = "held out at fitting"
_LEGEND_HEIGHT = 0.5  # in inches
_LEGEND_COLUMNS = 4
_ALL_SHARES = (-0.02, 1.02)  # so that a score under chance is as plain to see as one above it


def is_evaluation(table: pl.DataFrame) -> bool:
    return {"set", "layer"} <= set(table.columns) and bool(measures_in(table))


def measures_in(table: pl.DataFrame) -> list[str]:
    return [measure for measure in MEASURES if {measure, f"held_out_{measure}"} <= set(table.columns)]


def plot_evaluation(table: pl.DataFrame, path: str | os.PathLike[str] | None = None) -> Figure:
    """Draws lines by layer; dots where there is one layer; and for single heads, a heat map for each set."""
    if table.is_empty():
        raise SteerlineError("the table has no rows to draw")
    measures = measures_in(table)
    if "head" in table.columns:
        panels = _heat_maps(table, measures[0])
    elif table["layer"].n_unique() == 1:
        panels = [_dots(table, measure) for measure in measures]
    else:
        panels = [_lines(table, measure) for measure in measures]
    size = (sum(panel.width for panel in panels), max(panel.height for panel in panels) + _LEGEND_HEIGHT)
    with styled():
        figure = NotebookFigure(figsize=size, dpi=120, layout="constrained")
        all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for panel, axes in zip(panels, all_axes, strict=True):
            panel.draw(axes)
        lines, names = all_axes[0].get_legend_handles_labels()
        if lines:
            figure.legend(lines, names, loc="outside lower center", ncols=_LEGEND_COLUMNS, frameon=False)
        if path is not None:
            save_figure(figure, Path(path))
    return figure


def _lines(table: pl.DataFrame, measure: str) -> Panel:
    held_out = _held_out(table, measure).sort("layer")

    def draw(axes: Axes) -> None:
        if not held_out.is_empty():
            axes.plot(held_out["layer"], held_out[measure], "k--", linewidth=1.2, label=_HELD_OUT, zorder=3)
        for (name,), rows in table.partition_by("set", as_dict=True).items():
            rows = rows.sort("layer")
            # The space keeps a name that starts with "_", which matplotlib would leave out of the legend.
            [line] = axes.plot(rows["layer"], rows[measure], marker="o", markersize=3, label=f" {label(name)}")
            low = floats(rows, f"{measure}_low")
            high = floats(rows, f"{measure}_high")
            axes.fill_between(rows["layer"], low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.axhline(_chance(measure), color="grey", linewidth=0.6)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="layer", ylabel=MEASURES[measure])
        if measure != "r2":
            axes.set_ylim(_ALL_SHARES)

    return Panel(draw, width=5.5)


def _dots(table: pl.DataFrame, measure: str) -> Panel:
    of_sets = table.select("set", measure, low=f"{measure}_low", high=f"{measure}_high")
    rows = pl.concat([_held_out(table, measure), of_sets], how="diagonal")
    dots = charts.dots(rows, list(rows["set"]), measure, MEASURES[measure], level=_chance(measure))

    def draw(axes: Axes) -> None:
        dots.draw(axes)
        if measure != "r2":
            axes.set_xlim(_ALL_SHARES)

    return dots._replace(draw=draw)


def _heat_maps(table: pl.DataFrame, measure: str) -> list[Panel]:
    """Returns a map for the held-out scores and one for each set, all on one scale of colours."""
    of_sets = [rows for rows in (_held_out(table, measure), *table.partition_by("set")) if not rows.is_empty()]
    chance = _chance(measure)
    reach = max(float(np.nanmax(abs(floats(rows, measure) - chance))) for rows in of_sets) or 1.0

    def heat_map(rows: pl.DataFrame) -> Panel:
        head = pl.col("head").cast(pl.String)
        panel = charts.heat_map(rows.sort("head"), head, "head", measure, MEASURES[measure], centre=chance)

        def draw(axes: Axes) -> None:
            panel.draw(axes)
            axes.images[0].set_clim(chance - reach, chance + reach)
            axes.set_title(label(rows["set"][0]), loc="left")

        return panel._replace(draw=draw)

    return [heat_map(rows) for rows in of_sets]


def _held_out(table: pl.DataFrame, measure: str) -> pl.DataFrame:
    """Returns the held-out scores as if they were a set's. Every set's rows repeat them."""
    place = [column for column in ("layer", "head") if column in table.columns]
    scores = table.select(pl.lit(_HELD_OUT).alias("set"), *place, pl.col(f"held_out_{measure}").alias(measure))
    return scores.drop_nulls(measure).unique(place, maintain_order=True)


def _chance(measure: str) -> float:
    return 0.0 if measure == "r2" else 0.5
