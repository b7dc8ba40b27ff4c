"""What the figures share: colours, axes, and saving."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import NotRequired, TypedDict

import matplotlib
import polars as pl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from steerline_data.files import atomic_write


class LineStyle(TypedDict):
    color: str
    marker: str
    markevery: NotRequired[int]


class AreaStyle(TypedDict):
    color: str
    alpha: float
    linewidth: float


Styles = dict[str, LineStyle]
"""Each concept's look, by name."""

WIDTH = 9.0
NULL_BAND = AreaStyle(color="#bbbbbb", alpha=0.45, linewidth=0)
GUIDE = "#444444"
"""The colour of a line that is there to compare with."""
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"
_LEGEND_CHARACTERS = 115  # what one line of the figure holds
_HANDLE_CHARACTERS = 6  # what an entry's mark and gap take of it
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]  # Okabe and Ito's, for all colour vision
_MARKERS = "os^DvPX"


@dataclass(frozen=True)
class SavedFigure:
    name: str
    caption: str
    uri: str
    """The SVG as a data URI, for a self-contained page."""


def save(folder: Path, name: str, caption: str, draw: Callable[[], Figure]) -> SavedFigure:
    """Writes `name`.png and `name`.svg."""
    with _house_style():
        figure = draw()
        with atomic_write(folder / f"{name}.png") as partial:
            figure.savefig(partial, format="png", dpi=130)
        figure.set_layout_engine("none")  # laying out is most of the cost, and is done
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    with atomic_write(folder / f"{name}.svg") as partial:
        partial.write_bytes(svg.getvalue())
    uri = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return SavedFigure(name, caption, uri)


def _house_style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(
        {
            "text.parse_math": False,  # a user's $ is a dollar
            "text.usetex": False,
            "font.size": 10,
            "axes.titlesize": 10.5,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
            "lines.markersize": 4,
            "svg.hashsalt": "steerline",  # the same findings give the same bytes
        }
    )


def panels(
    count: int, height: float, columns: int = 3, *, sharex: bool = False, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its `count` panels, in rows of `columns`, each row `height` inches high."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH, 0.5 + rows * height), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, sharex=sharex, sharey=sharey).ravel())
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def styles(target: str, terms: Sequence[str]) -> Styles:
    """Returns each concept's look, which is the same in every figure, and differs from others in its marker too."""
    looks = {
        name: LineStyle(color=colour, marker=marker)
        for name, colour, marker in zip(terms, cycle(_COLOURS), cycle(_MARKERS))
    }
    looks[target] = LineStyle(color="#222222", marker="*")
    return looks


def curve(axes: Axes, rows: pl.DataFrame, column: str, label: str, style: LineStyle, prefix: str = "") -> None:
    """Draws a column over `layer`, with its interval from the columns `<prefix>low` and `<prefix>high`."""
    axes.plot(rows["layer"], rows[column], label=label, **style)
    interval_band(axes, rows["layer"], rows[prefix + "low"], rows[prefix + "high"], style["color"])
    layer_axis(axes)


def interval_band(axes: Axes, x: pl.Series, low: pl.Series, high: pl.Series, colour: str) -> None:
    axes.fill_between(x, low.to_numpy(), high.to_numpy(), color=colour, alpha=0.18, linewidth=0)


def layer_axis(axes: Axes) -> None:
    axes.set_xlabel("layer")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def zero_line(axes: Axes) -> None:
    axes.axhline(0, color=GUIDE, linewidth=0.7)


def legend(figure: Figure, axes: Sequence[Axes]) -> None:
    """Puts one legend above the figure, with each of the panels' labels once."""
    handles: dict[str, Artist] = {}
    for panel in axes:
        panel_handles, labels = panel.get_legend_handles_labels()
        handles.update(zip(labels, panel_handles, strict=True))
    widest = max(len(label) for label in handles) + _HANDLE_CHARACTERS
    columns = min(len(handles), max(1, _LEGEND_CHARACTERS // widest))
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=columns)
