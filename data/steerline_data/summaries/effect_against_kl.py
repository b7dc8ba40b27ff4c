"""The chart of what each case gains, its effect, against what it costs, its KL from the baseline."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from numpy.typing import NDArray

from steerline_data.summaries.charts import BLUE, NOISE_SHADE, SHORT_LABEL, Panel, alpha_colours, caption, floats, label

_MOST_NAMED_POINTS = 12
_SMALLEST_KL = 1e-4  # a logarithmic axis is linear below this, so that it can show 0
_WIDEST_LINEAR_RANGE = 100  # the largest KL over the smallest
# The room that a name takes, as shares of the panel.
_CHARACTER_WIDTH = 0.02
_LINE_HEIGHT = 0.05


def effect_against_kl(cases: pl.DataFrame, measure: str, kl_measure: str, is_grid: bool) -> Panel:
    """Draws a point for each case. A grid's points have the colours of their alphas, and a column `layers`."""
    kl = floats(cases, "kl")
    effects = floats(cases, "effect")
    colours = alpha_colours(cases["alpha"], cases["alpha"]) if is_grid else BLUE
    differ_only_in_alpha = is_grid and cases["layers"].n_unique() == 1
    names = cases["alpha"].cast(pl.String) if differ_only_in_alpha else cases["case"]

    def draw(axes: Axes) -> None:
        axes.scatter(kl, effects, c=colours, s=18, zorder=2, snap=False)
        if "noise" in cases.columns:
            _shade_noise(axes, cases)
        axes.axhline(0, color="grey", linewidth=0.6)
        _choose_scale(axes, kl)
        axes.margins(x=0.12)
        axes.set(xlabel=kl_measure, ylabel=measure)
        axes.set_xlim(left=0)
        axes.autoscale_view()  # so that the points have their final places before they are named
        if len(cases) <= _MOST_NAMED_POINTS:
            _name_points(axes, kl, effects, names)

    return Panel(draw)


def _shade_noise(axes: Axes, cases: pl.DataFrame) -> None:
    """Shades the median case's noise, and draws hollow each point that is within its own."""
    noise = np.nanmedian(floats(cases, "noise"))
    axes.axhspan(-noise, noise, **NOISE_SHADE)
    axes.axvspan(0, np.nanmedian(floats(cases, "kl_noise")), **NOISE_SHADE)
    unclear = cases.filter(pl.col("within_noise") | pl.col("kl_within_noise"))
    axes.scatter(floats(unclear, "kl"), floats(unclear, "effect"), c="white", s=12, linewidths=0, zorder=3, snap=False)
    caption(axes, "grey: typical noise; hollow: effect or KL within its own")


def _choose_scale(axes: Axes, kl: NDArray[np.float64]) -> None:
    """Makes the axis logarithmic where the KLs span a wide range."""
    smallest = max(np.nanmin(kl), _SMALLEST_KL)
    if np.nanmax(kl) > _WIDEST_LINEAR_RANGE * smallest:
        power_of_ten = 10 ** np.floor(np.log10(smallest))
        axes.set_xscale("symlog", linthresh=power_of_ten)
        axes.xaxis.set_major_formatter("{x:g}")  # the usual one writes mathtext, which is off for users' text


def _name_points(axes: Axes, kl: NDArray[np.float64], effects: NDArray[np.float64], names: pl.Series) -> None:
    """Names the points from the largest effect down, and skips one whose name would overlap an earlier name."""
    to_shares_of_the_panel = axes.transScale + axes.transLimits
    places = to_shares_of_the_panel.transform(np.column_stack([kl, effects]))  # [cases, 2]
    named: list[int] = []
    for case in np.argsort(-abs(effects)).tolist():
        name = label(names[case], SHORT_LABEL)
        room = [_CHARACTER_WIDTH * len(name), _LINE_HEIGHT]
        distances = abs(places[named] - places[case])  # [named points, 2]
        overlaps = (distances < room).all(axis=1)
        if not overlaps.any():
            named.append(case)
            axes.annotate(name, (kl[case], effects[case]), xytext=(4, 3), textcoords="offset points", fontsize=7)
