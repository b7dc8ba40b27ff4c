"""A summary as a figure: a row of panels for each group."""

import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
import polars as pl
from matplotlib.figure import Figure

from steerline_data.errors import SteerlineError
from steerline_data.files import atomic_write
from steerline_data.summaries import head_panels, judged, panels, patch_panels
from steerline_data.summaries.charts import Panel, label
from steerline_data.summaries.summary import Summary, SummaryKind

_MOST_ROWS = 12
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
_STYLING = threading.RLock()  # matplotlib's settings are global, so one thread's end would undo another's style
_SHOWN_WITHIN_A_PANEL = ("case", "layer", "alpha", "head", "position")
_SHOWN_BY_KIND: dict[SummaryKind, tuple[str, ...]] = {  # where those are others
    "attention": ("layer", "head"),
    "patterns": ("layer", "head"),
    "logit_attribution": ("site", "layer", "head"),
}
# Patterns, sweeps and losses are drawn from more than their table. The other kinds have all groups in one panel.
_PANELS: dict[SummaryKind, Callable[[pl.DataFrame], list[Panel]]] = {
    "patch": patch_panels.of_patch,
    "attention": head_panels.of_attention_to_keys,
    "logit_attribution": head_panels.of_logit_attribution,
    "judge": judged.panels_of_judged,
    "probe": panels.of_probe,
    "lens": panels.of_lens,
    "features": panels.of_features,
}


class NotebookFigure(Figure):
    """Shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        with styled():
            self.savefig(png, format="png")
        return png.getvalue()


class _PanelRow(NamedTuple):
    title: str
    panels: list[Panel]


class _Group(NamedTuple):
    """The part of a summary that has one value in each column by which the figure is split."""

    values: dict[str, object]  # by column
    table: pl.DataFrame

    @property
    def title(self) -> str:
        return ", ".join(f"{column} = {value}" for column, value in self.values.items())


def plot_summary(summary: Summary, path: str | os.PathLike[str] | None = None) -> Figure:
    """Returns the summary's figure, and saves it if there is a path."""
    if summary.kind == "patterns":
        rows = _rows_of_patterns(summary)
    elif summary.kind in ("sweep", "loss"):
        rows = [_PanelRow(group.title, panels.of_cases(group.table, summary.contrast)) for group in _groups(summary)]
    elif summary.kind in _PANELS:
        rows = [_PanelRow(group.title, _PANELS[summary.kind](group.table)) for group in _groups(summary)]
    else:
        rows = [_PanelRow("", panels.of_means(summary.table, summary.by))]
    return _plotted(rows, path)


def plot_panel(panel: Panel, path: str | os.PathLike[str] | None = None) -> Figure:
    """Returns a figure of one chart, and saves it if there is a path."""
    return _plotted([_PanelRow("", [panel])], path)


def _plotted(rows: list[_PanelRow], path: str | os.PathLike[str] | None) -> Figure:
    with styled():
        figure = _drawn(rows)
        if path is not None:
            save_figure(figure, Path(path))
    return figure


def _rows_of_patterns(summary: Summary) -> list[_PanelRow]:
    """Patterns are drawn from the table itself, since prompts of different lengths have no mean."""
    rows = []
    for group in _groups(summary):
        of_group = summary.rows
        for column, value in group.values.items():
            of_group = of_group.filter(pl.col(column).eq_missing(pl.lit(value)))
        rows += [_PanelRow(group.title, row) for row in head_panels.of_patterns(group.table, of_group)]
    return rows


def _groups(summary: Summary) -> list[_Group]:
    table = summary.table
    within_a_panel = _SHOWN_BY_KIND.get(summary.kind, _SHOWN_WITHIN_A_PANEL)
    by = [column for column in summary.by if column not in within_a_panel]
    may_split_by_vector = "vector" in table.columns and "vector" not in by
    if may_split_by_vector and (summary.kind == "lens" or panels.is_grid(table)):
        by.append("vector")
        table = table.filter(pl.col("vector").is_not_null())  # the baseline has none
    groups = table.partition_by(by, as_dict=True) if by else {(): table}
    if len(groups) > _MOST_ROWS:
        raise SteerlineError(f"{len(groups)} values of {', '.join(by)} are too many for a figure; filter the table")
    # Within its group, a label with the name of a patch's axis must not be drawn as that axis.
    no_axes = {"cell", "neuron"}.intersection(by)
    return [_Group(dict(zip(by, values, strict=True)), group.drop(no_axes)) for values, group in groups.items()]


def _drawn(rows: list[_PanelRow]) -> Figure:
    heights = [max(panel.height for panel in row.panels) for row in rows]
    columns = zip_longest(*(row.panels for row in rows))
    widths = [max(panel.width for panel in column if panel) for column in columns]
    figure = NotebookFigure(figsize=(sum(widths), sum(heights)), dpi=120, layout="constrained")
    grid = figure.add_gridspec(len(rows), len(widths), height_ratios=heights, width_ratios=widths)
    for row_index, row in enumerate(rows):
        for column, panel in enumerate(row.panels):
            axes = figure.add_subplot(grid[row_index, column])
            panel.draw(axes)
            if column == 0 and row.title:
                above_its_own = f"{label(row.title, longest=80)}\n{axes.get_title(loc='left')}"
                axes.set_title(above_its_own.rstrip("\n"), loc="left")
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    check_picture_path(path)
    with atomic_write(path) as partial:
        figure.savefig(partial, format=path.suffix.removeprefix(".").lower())


def check_picture_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SteerlineError(f"a plot goes to a .png, .svg or .pdf file, not {path}")


@contextmanager
def styled() -> Iterator[None]:
    with _STYLING, mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a token may be in any script
        yield
