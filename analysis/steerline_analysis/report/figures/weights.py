"""Figures of phase III."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from steerline_analysis.report.figures.canvas import (
    GUIDE,
    NULL_BAND,
    LineStyle,
    Styles,
    curve,
    legend,
    panels,
    zero_line,
)

_BLUE = LineStyle(color="#0072b2", marker="o")
_PURPLE = LineStyle(color="#aa3377", marker="s")


def beta_curves(regression: pl.DataFrame, on_rating: pl.DataFrame, styles: Styles) -> Figure:
    terms = regression.partition_by("term", as_dict=True)
    figure, axes = panels(len(terms), 3.0, sharey=True)
    for panel, ((name,), rows) in zip(axes, terms.items(), strict=True):
        low, high = rows["null_low"].to_numpy(), rows["null_high"].to_numpy()
        panel.fill_between(rows["layer"], low, high, label="95% of null directions", **NULL_BAND)
        curve(panel, rows, "beta", "", styles[name])
        rated = on_rating.filter(term=name)
        panel.plot(rated["layer"], rated["beta"], "--", color=GUIDE, linewidth=1, label="weight in the model's rating")
        panel.set_title(name)
        zero_line(panel)
    axes[0].set_ylabel("standardised beta")
    legend(figure, axes)
    return figure


def fit_curves(regression: pl.DataFrame) -> Figure:
    rows = regression.unique("layer", maintain_order=True)
    figure, (fit, truth) = panels(2, 2.8)
    low, high = rows["r2_null_low"].to_numpy(), rows["r2_null_high"].to_numpy()
    fit.fill_between(rows["layer"], low, high, label="95% of null directions", **NULL_BAND)
    curve(fit, rows, "r2", "", _BLUE, prefix="r2_")
    fit.set(title="fit of the weighted sum", ylabel="R²", ylim=(0, 1))
    curve(truth, rows, "r_truth", "", _PURPLE, prefix="r_truth_")
    truth.set(title="target's projection against the truth", ylabel="Pearson r")
    truth.set_ylim(top=1)
    zero_line(truth)
    legend(figure, [fit])
    return figure


def cell_plot(cells: pl.DataFrame) -> Figure:
    titles = {"projection": "target's projection (z, mean of late layers)", "rating": "model's rating"}
    figure, axes = panels(2, 0.6 + 0.3 * cells["cell"].n_unique(), sharey=True)
    for panel, (measure, title) in zip(axes, titles.items(), strict=True):
        rows = cells.filter(measure=measure)
        places = np.arange(len(rows))
        panel.hlines(places, rows["low"], rows["high"], color=_BLUE["color"])
        panel.plot(rows["mean"], places, "o", color=_BLUE["color"], markersize=6)
        panel.set_yticks(places, rows["cell"])
        panel.set(xlabel=title, ylim=(-0.5, len(rows) - 0.5))
        panel.locator_params(axis="x", nbins=5)
        panel.grid(axis="y", color="#eeeeee")
    return figure
