"""A `Tuned` as a figure: what each dose gained and cost, and beside it the held-out cases."""

import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from steerline_data.display import visible
from steerline_data.summaries.charts import BLUE, floats, label
from steerline_data.summaries.plot import NotebookFigure, save_figure, styled
from steerline_data.tuned.text import VERDICTS

if TYPE_CHECKING:
    from steerline_data.tuned.record import Tuned

_COLOURS = (BLUE, "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # told apart with any colour vision
_SCORES = (-0.05, 1.08)  # the limits of an axis of scores, which run from 0 to 1
_DOSE_ROOM = np.array([0.07, 0.04])  # what a dose's name takes, in fluency and in trait
_LONGEST_REASON = 600  # characters


def plot_tuned(tuned: "Tuned", path: str | os.PathLike[str] | None) -> Figure:
    """Returns the figure, and saves it if there is a path."""
    generated = tuned.trials.drop_nulls(["trait", "fluency"])
    with styled():
        figure = NotebookFigure(figsize=(10, 4.6), dpi=120, layout="constrained")
        figure.suptitle(f'"{label(tuned.trait.description, 70)}": {VERDICTS[tuned.outcome]}', x=0.01, ha="left")
        if generated.is_empty() and tuned.held_out.is_empty():
            figure.set_figheight(1.8)
            reason = textwrap.fill(visible(tuned.reason[:_LONGEST_REASON]), 130)
            _say(figure.add_subplot(), f"No steer generated replies, so there is nothing to draw.\n\n{reason}")
        else:
            left, right = figure.subplots(1, 2, width_ratios=[5, 4])
            _draw_trials(left, generated)
            _draw_held_out(right, tuned.held_out)
        if path is not None:
            save_figure(figure, Path(path))
    return figure


def _draw_trials(axes: Axes, generated: pl.DataFrame) -> None:
    """Draws a line through the doses of each method and layers, and rings the chosen trial."""
    if generated.is_empty():
        _say(axes, "No trial generated replies.")
        return
    by_dose = generated.sort("method", "layer", "layers", "scale", pl.col("alpha").abs())
    coloured = []
    for number, line in enumerate(by_dose.partition_by("method", "layers", "scale")):
        colour = _COLOURS[number % len(_COLOURS)]
        axes.plot(line["fluency"], line["trait"], marker="o", markersize=4, color=colour, label=_name_of(line))
        coloured.append(line.with_columns(colour=pl.lit(colour)))
    chosen = generated.filter("chosen")
    if not chosen.is_empty():
        axes.plot(chosen["fluency"], chosen["trait"], "o", markersize=12, fillstyle="none", color="k", label="chosen")
    _name_doses(axes, pl.concat(coloured))
    axes.legend(fontsize=8, borderpad=0.7)  # with a frame, so that its ring is not taken for a trial
    axes.set(xlabel="fluency", ylabel="trait", xlim=_SCORES, ylim=_SCORES)
    axes.set_title("The search's trials, each marked with its dose (alpha)", loc="left", fontsize=9)


def _name_of(line: pl.DataFrame) -> str:
    trial = line.row(0, named=True)
    noun = "layer" if trial["layers"].isdigit() else "layers"
    return label(f"{trial['method']}, {noun} {trial['layers']}, {trial['scale']}")


def _name_doses(axes: Axes, trials: pl.DataFrame) -> None:
    """Writes each dose beside its point, the chosen one first, and skips one that would cover an earlier dose."""
    named = np.empty((0, 2))  # [doses that are written, 2]
    for trial in trials.sort("chosen", descending=True, maintain_order=True).iter_rows(named=True):
        point = (trial["fluency"], trial["trait"])
        if (abs(named - point) < _DOSE_ROOM).all(axis=1).any():
            continue
        named = np.vstack([named, point])
        offset = (7, 5) if trial["chosen"] else (4, 3)  # in points; the ring needs room
        dose = f"{trial['alpha']:.3g}"
        axes.annotate(dose, point, xytext=offset, textcoords="offset points", fontsize=7, color=trial["colour"])


def _draw_held_out(axes: Axes, held_out: pl.DataFrame) -> None:
    """Draws a row for each case, with its trait above its fluency."""
    if held_out.is_empty():
        _say(axes, "No steer was tested on held-out questions.")
        return
    rows = np.arange(len(held_out))
    for measure, shift, colour, marker in (("trait", -0.12, "black", "o"), ("fluency", 0.12, "darkgrey", "s")):
        axes.hlines(rows + shift, floats(held_out, f"{measure}_low"), floats(held_out, f"{measure}_high"), color=colour)
        axes.plot(floats(held_out, measure), rows + shift, marker, markersize=5, color=colour, label=measure)
    axes.set_yticks(rows, [label(case) for case in held_out["case"]])
    axes.legend(frameon=False, fontsize=8, ncols=2, loc="upper left")
    axes.set(xlabel="mean, with its 95% interval", xlim=_SCORES, ylim=(len(rows) - 0.5, -0.8))  # the first at the top
    axes.set_title("On held-out questions", loc="left", fontsize=9)


def _say(axes: Axes, text: str) -> None:
    """Puts a text in the place of a chart."""
    axes.set_axis_off()
    axes.text(0, 0.5, text, va="center")
