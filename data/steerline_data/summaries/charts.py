"""The kinds of chart that a summary is drawn as. In each, `measure` is the text that names the value."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict

import matplotlib as mpl
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from steerline_data.display import visible
from steerline_data.summaries.agreement import has_estimates


class _Shade(TypedDict):
    color: str
    alpha: float
    linewidth: float
    zorder: float


BLUE = "#0072b2"
NOISE_SHADE = _Shade(color="grey", alpha=0.3, linewidth=0, zorder=0)
SHORT_LABEL = 28  # characters, for a name beside a point or under a heat map
_MOST_DOTS = 60
_MOST_LINES_IN_A_LEGEND = 16
_MOST_NAMED_COLUMNS = 100  # of a heat map


class Panel(NamedTuple):
    draw: Callable[[Axes], None]
    width: float = 5.0  # in inches
    height: float = 3.4


class MapRows(NamedTuple):
    """A heat map's rows, where they are not layers."""

    names: pl.Series  # for each of the table's rows, that of the map
    title: str


def lines(
    table: pl.DataFrame, x: str, y: str, measure: str, *, series: Sequence[str] = (), level: float | None = 0.0
) -> Panel:
    """Draws `y` against `x` with its interval: a line for each value of the `series` columns, and a rule at `level`."""
    ordered = table.sort(*series, x)
    groups = ordered.partition_by(list(series), as_dict=True) if series else {(): ordered}

    def draw(axes: Axes) -> None:
        for values, group in groups.items():
            colour = None
            if list(series) == ["alpha"]:
                colour = alpha_colours(group["alpha"], table["alpha"])[0]
            name = label(", ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values))
            # The space keeps a name that starts with "_", which matplotlib would leave out of the legend.
            [line] = axes.plot(group[x], floats(group, y), marker="o", markersize=3, color=colour, label=f" {name}")
            low = floats(group, "low")
            high = floats(group, "high")
            axes.fill_between(group[x], low, high, color=line.get_color(), alpha=0.18, linewidth=0)
        if has_estimates(table):
            estimated = table.filter(~pl.col("exact"))
            _draw_hollow(axes, floats(estimated, x), floats(estimated, y))
        if "noise" in table.columns:
            widest = table.drop_nulls("noise").group_by(x).agg(pl.col("noise").max()).sort(x)
            noise = floats(widest, "noise")
            axes.fill_between(widest[x], -noise, noise, **NOISE_SHADE)
            caption(axes, "grey: rounding noise")
        if level is not None:
            axes.axhline(level, color="grey", linewidth=0.6)
        if x == "layer":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if series and len(groups) <= _MOST_LINES_IN_A_LEGEND:
            axes.legend(title=label(", ".join(series)), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        axes.set(xlabel=x, ylabel=_on_two_lines(measure))

    return Panel(draw)


def dots(table: pl.DataFrame, names: Sequence[str], value: str, measure: str, *, level: float | None = 0.0) -> Panel:
    """Draws each row's `value` as a named dot with its interval. Of too many, it keeps those furthest from zero."""
    sizes = np.nan_to_num(abs(floats(table, value)))
    largest_first = np.argsort(-sizes, kind="stable")
    shown = np.sort(largest_first[:_MOST_DOTS])  # indices of the table's rows
    if len(shown) < len(table):
        measure += f" (the {len(shown)} largest of {len(table)})"

    def draw(axes: Axes) -> None:
        places = np.arange(len(shown))
        axes.hlines(places, floats(table, "low")[shown], floats(table, "high")[shown], color=BLUE)
        axes.plot(floats(table, value)[shown], places, "o", color=BLUE, markersize=4)
        if has_estimates(table):
            is_estimated = ~table["exact"].to_numpy()[shown]
            _draw_hollow(axes, floats(table, value)[shown][is_estimated], places[is_estimated])
        axes.set_yticks(places, [label(names[row]) for row in shown])
        if "noise" in table.columns and value == "effect":
            noise = floats(table, "noise")[shown]
            axes.barh(places, 2 * noise, left=-noise, **NOISE_SHADE)
            caption(axes, "grey: rounding noise")
        if level is not None:
            axes.axvline(level, color="grey", linewidth=0.6)
        axes.set(xlabel=measure, ylim=(len(shown) - 0.5, -0.5))  # the first row at the top

    return Panel(draw, width=5.5, height=max(1.2 + 0.2 * len(shown), 2.4))


def _draw_hollow(axes: Axes, x: ArrayLike, y: ArrayLike) -> None:
    """Marks these points as estimates."""
    axes.plot(x, y, "o", color=BLUE, markerfacecolor="white", markersize=4.5)
    caption(axes, "filled: exact; hollow: estimated")


def heat_map(
    table: pl.DataFrame,
    column_name: pl.Expr,
    across: str,
    value: str,
    measure: str,
    *,
    centre: float | None = 0.0,
    rows: MapRows | None = None,
) -> Panel:
    """Draws `value` with a row for each layer and a column for each `column_name`. `across` says what those are.

    Other `rows` are stacked in the table's order. Without a `centre`, the colours run from 0 up.
    """
    if rows is None:
        layers = table["layer"] if "layer" in table.columns else pl.Series(["all"] * len(table))
        rows = MapRows(layers, "layer")
        stacked = layers.unique().sort()
    else:
        stacked = rows.names.unique(maintain_order=True)
    names = table.select(column_name).to_series()
    row_of_name = {name: row for row, name in enumerate(stacked)}
    column_of_name = {name: column for column, name in enumerate(names.unique(maintain_order=True))}
    height = len(row_of_name)
    width = len(column_of_name)
    # Where each of the table's rows goes in the map: both are [table rows].
    map_rows = np.array([row_of_name[name] for name in rows.names])
    map_columns = np.array([column_of_name[name] for name in names])
    grid = np.full((height, width), np.nan)
    grid[map_rows, map_columns] = floats(table, value)

    def draw(axes: Axes) -> None:
        image = axes.imshow(grid, aspect="auto", origin="lower")
        _choose_colours(image, grid, centre)
        axes.figure.colorbar(image, ax=axes, label=_on_two_lines(measure))
        if "within_noise" in table.columns:
            unclear = table["within_noise"].fill_null(False).to_numpy()
            for row, column in zip(map_rows[unclear], map_columns[unclear], strict=True):
                axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, color="grey", alpha=0.15, linewidth=0))
            caption(axes, "grey: within rounding noise")
        if has_estimates(table):
            exact = table["exact"].to_numpy()
            axes.scatter(map_columns[exact], map_rows[exact], s=10, c="black", edgecolors="white", linewidths=0.5)
            caption(axes, "with a dot: exact; the rest is estimated" if exact.any() else "all is estimated")
        step = math.ceil(width / _MOST_NAMED_COLUMNS)
        labels = [label(name, SHORT_LABEL) for name in column_of_name]
        axes.set_xticks(range(0, width, step), labels[::step], rotation=0 if across == "head" else 90)
        axes.set_yticks(range(height), [label(name, SHORT_LABEL) for name in row_of_name])
        axes.set(xlabel=across, ylabel=rows.title)

    return Panel(draw, width=float(np.clip(2.4 + 0.2 * width, 5.5, 22)), height=max(1.8 + 0.16 * height, 4))


def _choose_colours(image: AxesImage, grid: NDArray[np.float64], centre: float | None) -> None:
    if centre is None:
        image.set(cmap="Blues", clim=(0, float(np.nan_to_num(grid).max()) or 1.0))
        return
    reach = float(np.nan_to_num(abs(grid - centre)).max()) or 1.0  # to each side of the centre
    image.set(cmap="RdBu_r", clim=(centre - reach, centre + reach))


def token_rows(table: pl.DataFrame) -> Panel:
    """Writes each layer's `top_tokens` on a line."""

    def draw(axes: Axes) -> None:
        for place, tokens in enumerate(table["top_tokens"]):
            axes.text(0.01, place, label("  ".join(map(repr, tokens)), longest=120), va="center")
        axes.set_yticks(range(len(table)), [str(layer) for layer in table["layer"]])
        axes.set(xticks=[], xlabel="the tokens that it promotes", ylabel="layer", ylim=(-0.5, len(table) - 0.5))

    return Panel(draw, width=8, height=0.8 + 0.22 * len(table))


def label(text: object, longest: int = 40) -> str:
    """Returns a user's text as one line of at most `longest` characters."""
    shown = visible(str(text)).replace("\n", r"\n").replace("\t", r"\t")
    return shown if len(shown) <= longest else f"{shown[: longest - 1]}…"


def caption(axes: Axes, text: str) -> None:
    """Adds a line of small print above the panel."""
    with_earlier_lines = f"{axes.get_title(loc='right')}\n{text}".strip()
    axes.set_title(with_earlier_lines, loc="right", fontsize=7, color="dimgrey")


def alpha_colours(alphas: pl.Series, all_alphas: pl.Series) -> NDArray[np.float64]:
    """Returns RGBA colours, [alphas, 4]: blue below zero and red above, and darker the larger among `all_alphas`."""
    sizes = np.unique(abs(all_alphas.to_numpy()))
    values = alphas.to_numpy()
    rank = sizes.searchsorted(abs(values)) + 1  # from 1, for the smallest
    darkness = 0.4 + 0.55 * rank / len(sizes)
    is_negative = values < 0
    return np.where(is_negative[:, None], mpl.colormaps["Blues"](darkness), mpl.colormaps["Reds"](darkness))


def floats(table: pl.DataFrame, column: str) -> NDArray[np.float64]:
    """Returns a column with NaN for its nulls, or all NaN if the table has no such column."""
    if column not in table.columns:
        return np.full(len(table), np.nan)
    return table[column].cast(pl.Float64).to_numpy()


def _on_two_lines(measure: str) -> str:
    return measure.replace(": ", ":\n")
