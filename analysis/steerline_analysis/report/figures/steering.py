"""Figures of phase IV."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from steerline_analysis.phases.steering import PUSHES, SCANNED, set_of
from steerline_analysis.report.figures.canvas import (
    GUIDE,
    NULL_BAND,
    Styles,
    curve,
    interval_band,
    legend,
    panels,
    zero_line,
)
from steerline_analysis.report.wording import INTERVENTIONS

_TITLES = {intervention: f"{words}, {set_of(intervention)} set" for intervention, words in INTERVENTIONS.items()}
_SHIFT = "shift in rating"


def shift_curves(
    steering: pl.DataFrame,
    random: pl.DataFrame,
    matched: pl.DataFrame | None,
    best: int | None,
    zone: Sequence[int],
    styles: Styles,
) -> Figure:
    figure, axes = panels(len(SCANNED), 2.1, columns=1, sharex=True)
    for panel, intervention in zip(axes, SCANNED, strict=True):
        if best is not None:
            left, right = min(zone) - 0.5, max(zone) + 0.5
            panel.axvspan(left, right, color="#f0e442", alpha=0.2, linewidth=0, label="qualifying run")
            panel.axvline(best, color=GUIDE, linestyle="--", linewidth=1, label="chosen layer")
        if intervention in PUSHES:
            of_random = random.filter(intervention=intervention)
            reach = of_random.group_by("layer").agg(pl.col("delta").abs().max()).sort("layer")
            panel.fill_between(reach["layer"], -reach["delta"], reach["delta"], label="random directions", **NULL_BAND)
        if intervention in PUSHES and matched is not None:
            for rows in matched.filter(intervention=intervention).partition_by("concept"):
                panel.plot(rows["layer"], rows["delta"], ":", color="#222222", linewidth=1.2, label="matched placebos")
        for (name,), rows in steering.filter(intervention=intervention).group_by("concept", maintain_order=True):
            curve(panel, rows, "delta", name, styles[name])
        panel.set(title=_TITLES[intervention], ylabel=_SHIFT)
        panel.label_outer()
        zero_line(panel)
    legend(figure, axes)
    return figure


def chosen_layer(held_out: pl.DataFrame, styles: Styles) -> Figure:
    interventions = held_out["intervention"].unique(maintain_order=True)
    height = 0.7 + 0.4 * held_out["concept"].n_unique()
    figure, axes = panels(len(interventions), height, columns=2, sharey=True, sharex=True)
    for panel, intervention in zip(axes, interventions, strict=True):
        rows = held_out.filter(intervention=intervention)
        places = np.arange(len(rows))
        panel.axvspan(rows["null_low"][0], rows["null_high"][0], label="all random directions", **NULL_BAND)
        panel.barh(places, rows["delta"], 0.55, color=[styles[name]["color"] for name in rows["concept"]])
        panel.hlines(places, rows["low"].to_numpy(), rows["high"].to_numpy(), color="black", label="95% interval")
        if rows["reversed"].count():
            panel.plot(rows["reversed"], places, "D", color="black", mfc="white", markersize=6, label="scale reversed")
        panel.axvline(0, color=GUIDE, linewidth=0.7)
        panel.set_yticks(places, rows["concept"])
        panel.set(title=_TITLES[intervention], xlabel=_SHIFT, ylim=(len(rows) - 0.5, -0.5))
        panel.use_sticky_edges = False
    legend(figure, axes)
    return figure


def dose_response(dose: pl.DataFrame, scale: str, styles: Styles) -> Figure:
    figure, (shift, mass) = panels(2, 2.8)
    for (name,), rows in dose.sort("alpha").group_by("concept", maintain_order=True):
        shift.plot(rows["alpha"], rows["delta"], label=name, **styles[name])
        interval_band(shift, rows["alpha"], rows["low"], rows["high"], styles[name]["color"])
        mass.plot(rows["alpha"], rows["mass"], **styles[name])
    axis = f"{scale} alpha (high set < 0 < low set)"
    shift.set(xlabel=axis, ylabel=_SHIFT)
    mass.set(xlabel=axis, ylabel="probability of the digits", ylim=(0, 1.05))
    zero_line(shift)
    legend(figure, [shift])
    return figure
