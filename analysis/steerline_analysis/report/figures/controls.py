"""Figures of the controls: specificity, the manipulation checks, and the design's weights."""

from collections.abc import Sequence
from itertools import cycle, product

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from steerline_analysis.phases.steering import PUSHES
from steerline_analysis.report.figures.canvas import GUIDE, LineStyle, Styles, curve, legend, panels, zero_line
from steerline_analysis.report.wording import INTERVENTIONS, READOUTS

_COLOURS = {"target": ["#0072b2"], "unrelated": ["#777777", "#bbbbbb", "#444444"], "opposite": ["#d55e00", "#e69f00"]}
"""The colours of the questions of each kind."""
_BARS_HEIGHT = 0.8
"""The share of a concept's line that its bars take together."""


def specificity(table: pl.DataFrame, placebos: Sequence[str]) -> Figure:
    """Draws a panel for each push, in which each concept has a bar for each question."""
    concepts = table["concept"].unique(maintain_order=True)
    questions = table["question"].unique(maintain_order=True)
    labels = [f"{name}\n(placebo)" if name in placebos else name for name in concepts]
    inches_per_concept = 0.15 + 0.13 * len(questions)
    figure, axes = panels(len(PUSHES), 0.8 + len(concepts) * inches_per_concept, sharey=True, sharex=True)
    height = _BARS_HEIGHT / len(questions)
    for panel, intervention in zip(axes, PUSHES, strict=True):
        colours = {kind: cycle(palette) for kind, palette in _COLOURS.items()}
        for index, question in enumerate(questions):
            rows = table.filter(intervention=intervention, question=question)
            kind = rows["kind"][0]
            places = np.arange(len(rows)) - _BARS_HEIGHT / 2 + (index + 0.5) * height
            panel.barh(places, rows["delta"], height, color=next(colours[kind]), label=f"{question} ({kind})")
            panel.hlines(places, rows["low"].to_numpy(), rows["high"].to_numpy(), color="black", linewidth=1)
        panel.axvline(0, color=GUIDE, linewidth=0.7)
        panel.set_yticks(range(len(concepts)), labels)
        panel.set(title=INTERVENTIONS[intervention], xlabel="shift in rating", ylim=(len(concepts) - 0.5, -0.5))
        panel.use_sticky_edges = False
    legend(figure, axes)
    return figure


def readouts(table: pl.DataFrame, factors: Sequence[str], styles: Styles) -> Figure:
    places = table["readout"].unique(maintain_order=True)
    figure, axes = panels(len(factors) * len(places), 2.1, columns=len(places), sharey=True, sharex=True)
    for panel, (name, readout) in zip(axes, product(factors, places), strict=True):
        for (factor,), rows in table.filter(measure=name, readout=readout).group_by("factor", maintain_order=True):
            style: LineStyle = {**styles[factor], "markevery": 3}
            curve(panel, rows, "r", f"r with {factor}", style)
        panel.set(title=f"{name} projection\n{READOUTS[readout]}", ylabel="r within families", ylim=(-1, 1.05))
        panel.label_outer()
        zero_line(panel)
    legend(figure, axes)
    return figure


def design_curves(design: pl.DataFrame, regression: pl.DataFrame, styles: Styles) -> Figure:
    terms = regression.partition_by("term", as_dict=True)
    figure, axes = panels(len(terms), 3.0, sharey=True)
    for panel, ((name,), betas) in zip(axes, terms.items(), strict=True):
        curve(panel, design.filter(measure="projection", term=name), "weight", "", styles[name], prefix="weight_")
        panel.plot(betas["layer"], betas["beta"], "--", color=GUIDE, linewidth=1, label="the regression's beta")
        in_rating = design.filter(measure="rating", term=name)["weight"].item()
        if in_rating is not None:
            panel.axhline(in_rating, color=GUIDE, linestyle=":", label="weight in the rating, by the design")
        panel.set_title(name)
        zero_line(panel)
    axes[0].set_ylabel("weight by the design")
    legend(figure, axes)
    return figure
