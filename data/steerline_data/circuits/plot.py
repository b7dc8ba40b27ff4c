"""A circuit's figure: its graph, with the faithfulness at each size and a legend beside it. Lengths are in inches."""

import os
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from steerline_data.circuits.graph import Graph
from steerline_data.errors import SteerlineError
from steerline_data.summaries.charts import BLUE, label
from steerline_data.summaries.plot import NotebookFigure, save_figure, styled

if TYPE_CHECKING:
    from steerline_data.circuits.circuit import Circuit

MOST_DRAWN_EDGES = 200
_MARGIN = 0.15
_TITLE_HEIGHT = 0.6
_LEAST_GRAPH_WIDTH = 4.2  # which its title takes
_CURVE_WIDTH = 3.2
_CURVE_HEIGHT = 2.4
_AXIS_ROOM = 0.75  # for the curve's ticks and labels
_LEGEND_HEIGHT = 2.0
_MOST_NAMED_SIZES = 7
_MARK = "#d55e00"


def plot_circuit(circuit: "Circuit", edges: int, path: str | os.PathLike[str] | None) -> Figure:
    if isinstance(edges, bool) or not isinstance(edges, Integral) or not 1 <= edges <= MOST_DRAWN_EDGES:
        raise SteerlineError(f"a picture can show from 1 to {MOST_DRAWN_EDGES} edges, not {edges!r:.40}")
    drawn = circuit.edges.head(edges)
    description = circuit.description
    graph = Graph(drawn, heads_in_a_group=description.heads // max(description.kv_heads, 1))

    curve_left = _MARGIN + max(graph.width, _LEAST_GRAPH_WIDTH) + _AXIS_ROOM
    top = _MARGIN + max(graph.height, _CURVE_HEIGHT + _AXIS_ROOM + _LEGEND_HEIGHT)
    with styled():
        figure = NotebookFigure(figsize=(curve_left + _CURVE_WIDTH + 2 * _MARGIN, top + _TITLE_HEIGHT), dpi=120)
        graph_axes = _add_axes(figure, _MARGIN, top, graph.width, graph.height)
        graph.draw(graph_axes)
        title = f"The first {len(drawn)} of {len(circuit.edges):,} edges\n{label(description.model, longest=55)}"
        graph_axes.set_title(title, loc="left", fontsize=10)

        curve_axes = _add_axes(figure, curve_left, top, _CURVE_WIDTH, _CURVE_HEIGHT)
        _draw_faithfulness(curve_axes, circuit, len(drawn))
        below_the_curve = (0, -_AXIS_ROOM / _CURVE_HEIGHT)
        curve_axes.legend(handles=graph.legend(), loc="upper left", bbox_to_anchor=below_the_curve, frameon=False)
        if path is not None:
            save_figure(figure, Path(path))
    return figure


def _add_axes(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    figure_width, figure_height = figure.get_size_inches()
    bottom = top - height
    return figure.add_axes((left / figure_width, bottom / figure_height, width / figure_width, height / figure_height))


def _draw_faithfulness(axes: Axes, circuit: "Circuit", drawn: int) -> None:
    """Draws the sizes that were measured, and marks the drawn one. It reads no value off the line between them."""
    table = circuit.faithfulness
    sizes = table["edges"].to_list()
    for level in (0, 1):
        axes.axhline(level, color="lightgrey", linewidth=0.8)
    axes.vlines(sizes, table["low"].to_numpy(), table["high"].to_numpy(), color=BLUE, linewidth=1)
    axes.plot(sizes, table["faithfulness"], color=BLUE, marker="o", markersize=4, linewidth=0.8)
    axes.axvline(drawn, color=_MARK, linewidth=0.8, linestyle="dashed")

    if 0 in sizes:
        axes.set_xscale("symlog", linthresh=1)
    else:
        axes.set_xscale("log")
    if len(sizes) <= _MOST_NAMED_SIZES:
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes], fontsize=8)
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="edges", ylabel="share of the way to the source")

    at_drawn = table.filter(edges=drawn)["faithfulness"]
    mark = f"the {drawn} drawn: " + ("not measured" if at_drawn.is_empty() else f"{at_drawn[0]:.2f}")
    axes.annotate(mark, (1, 0.08), xycoords="axes fraction", ha="right", color=_MARK)
    pairs = f"{circuit.pairs:,} pair{'s' if circuit.pairs > 1 else ''}"
    where = f"the {pairs} that chose the edges" if circuit.is_scored_on_its_pairs else f"{pairs}, with the edges given"
    intervals = ", with 95% intervals" if circuit.pairs > 1 else ""
    axes.set_title(f"Faithfulness{intervals}\non {where}", loc="left", fontsize=10)
