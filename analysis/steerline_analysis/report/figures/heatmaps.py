"""The paper's figures 1, 4 and 7: one row for each model, over relative depth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import polars as pl
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from steerline_analysis.phases.steering import PUSHES
from steerline_analysis.report.figures.canvas import DIVERGING, SEQUENTIAL, SavedFigure, layer_axis, panels, save
from steerline_analysis.statistics.inference import Floats
from steerline_data.display import visible

HEATMAP_TABLES = ("accuracy", "regression", "steering")
_HALF_HEIGHT = 0.47
"""Half of a strip's height, in lines. It leaves a thin gap between strips."""


class Strip(NamedTuple):
    """One line of a heatmap."""

    label: str
    values: Floats
    """[layers]"""


@dataclass(frozen=True)
class ModelTables:
    label: str
    layers: int
    tables: Mapping[str, pl.DataFrame]


def draw_heatmaps(folder: Path, models: Sequence[ModelTables]) -> list[SavedFigure]:
    accuracy = _blocks(models, "accuracy", "concept", "accuracy")
    beta = _blocks(models, "regression", "term", "beta")
    shifts = {}
    for push in PUSHES:
        for title, strips in _blocks(models, "steering", "concept", "delta_pct", intervention=push).items():
            shifts[f"{push} {title}".strip()] = strips
    by_layer = len(models) == 1
    return [
        save(
            folder,
            "1-accuracy-heatmap",
            "Figure 1. Held-out accuracy of each concept's direction. Chance is 0.5.",
            lambda: _heatmap(accuracy, "accuracy", SEQUENTIAL, Normalize(0.5, 1), by_layer),
        ),
        save(
            folder,
            "4-weights-heatmap",
            "Figure 4. Standardised weight of each purified direction in the target. Grey layers are degenerate.",
            lambda: _heatmap(beta, "beta", DIVERGING, _symmetric(beta), by_layer),
        ),
        save(
            folder,
            "7-steering-heatmap",
            "Figure 7. Shift of the rating when one layer is steered, as a percentage of the unsteered rating, on all "
            "families. A factor should be red when amplified and blue when suppressed, and a placebo white.",
            lambda: _heatmap(shifts, "shift (%)", DIVERGING, _symmetric(shifts), by_layer),
        ),
    ]


def _blocks(models: Sequence[ModelTables], table: str, key: str, column: str, **only: str) -> dict[str, list[Strip]]:
    """Returns blocks of strips by title: a strip of `column` for each model and value of `key`, from the rows `only`.

    One model gives one block without a title. Several give a block for each concept, with a strip for each model.
    """
    blocks: dict[str, list[Strip]] = {}
    for model in models:
        frame = model.tables[table]
        if only:
            frame = frame.filter(**only)
        for (name,), rows in frame.group_by(key, maintain_order=True):
            values = np.full(model.layers, np.nan)
            values[rows["layer"].to_numpy()] = rows[column].to_numpy()
            if len(models) == 1:
                blocks.setdefault("", []).append(Strip(name, values))
            else:
                blocks.setdefault(name, []).append(Strip(visible(model.label), values))
    return blocks


def _symmetric(blocks: Mapping[str, list[Strip]]) -> Normalize:
    """Returns a colour scale that is centred on 0 and holds every value."""
    largest = max(np.nanmax(np.abs(strip.values)) for strips in blocks.values() for strip in strips)
    reach = largest or 1
    return Normalize(-reach, reach)


def _heatmap(blocks: Mapping[str, list[Strip]], label: str, colours: str, norm: Normalize, by_layer: bool) -> Figure:
    tallest = max(map(len, blocks.values()))
    figure, axes = panels(len(blocks), 0.35 + 0.3 * tallest, columns=1, sharex=True)
    palette = matplotlib.colormaps[colours].with_extremes(bad="#999999")
    for panel, (title, strips) in zip(axes, blocks.items(), strict=True):
        for line, strip in enumerate(strips):
            layers = len(strip.values)
            x_edges = np.arange(layers + 1) - 0.5 if by_layer else np.linspace(0, 1, layers + 1)
            y_edges = [line - _HALF_HEIGHT, line + _HALF_HEIGHT]
            mesh = panel.pcolormesh(x_edges, y_edges, strip.values[None], cmap=palette, norm=norm)
        panel.set_yticks(range(len(strips)), [strip.label for strip in strips])
        panel.set_ylim(len(strips) - 0.5, -0.5)
        panel.set_title(title, loc="left")
    if by_layer:
        layer_axis(axes[-1])
    else:
        axes[-1].set_xlabel("relative depth")
    extend = "min" if colours == SEQUENTIAL else "neither"
    figure.colorbar(mesh, ax=axes, label=label, extend=extend, aspect=7 * figure.get_figheight())
    return figure
