"""The panels of what heads attend to, and of what they add."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from numpy.typing import NDArray

from steerline_data.summaries import charts
from steerline_data.summaries.charts import Panel

HEAD_NAME = pl.format("{}.{}", "layer", "head")
_MOST_PATTERNS = 12  # each is a panel
_PATTERNS_IN_A_ROW = 4
_MOST_HEADS = 32  # as the rows of one panel
_MOST_NAMED_TOKENS = 48
_INCHES_PER_NAME = 0.14
_NAMES_OF_PARTS = {"mlp_out": "MLP", "resid_pre": "embedding"}


def of_attention_to_keys(table: pl.DataFrame) -> list[Panel]:
    head = pl.col("head").cast(pl.String)
    return [charts.heat_map(table.sort("head"), head, "head", "weight", "mean weight on the keys", centre=None)]


def of_logit_attribution(table: pl.DataFrame) -> list[Panel]:
    """Shows one map, with columns for the heads, the MLPs and each other part. What has no layer lies lowest."""
    parts = table.sort("head", pl.col("site") != "mlp_out", nulls_last=True, maintain_order=True)
    parts = parts.with_columns(pl.col("layer").fill_null(-1))
    column_name = pl.coalesce(pl.col("head").cast(pl.String), pl.col("site").replace(_NAMES_OF_PARTS))
    measure = "direct effect: mean difference of logits"
    panel = charts.heat_map(parts, column_name, "head, or other part", "effect", measure)
    layers = parts["layer"].unique().sort()

    def draw(axes: Axes) -> None:
        panel.draw(axes)
        axes.set_yticks(range(len(layers)), ["none" if layer < 0 else str(layer) for layer in layers])
        axes.set_facecolor("0.85")  # where there is no part

    return [panel._replace(draw=draw, width=panel.width + 1)]


def of_patterns(table: pl.DataFrame, rows: pl.LazyFrame) -> list[list[Panel]]:
    """Returns rows of panels with the first prompt's weights, in the heads whose `top_weight` is highest.

    `table` is the summary of `rows`.
    """
    first_row = rows.select(pl.col("row").first()).collect().item()
    of_prompt = rows.filter(row=first_row)
    attending = of_prompt.select("position", "token").unique().sort("position").collect()
    positions = list(attending["position"])
    tops = of_prompt.select("top_position", "top_token").unique().collect()
    spelled = dict(tops.iter_rows()) | dict(attending.iter_rows())  # the table has no text for the other tokens
    key_names = [f"{position}: {spelled.get(position, '')}" for position in range(positions[-1] + 1)]

    most = _MOST_HEADS if len(positions) == 1 else _MOST_PATTERNS
    heads = table.sort("top_weight", descending=True, maintain_order=True).select("layer", "head").head(most)
    of_heads = of_prompt.join(heads.lazy(), ["layer", "head"], how="semi").sort("layer", "head", "position")
    shown = of_heads.select("position", "weights", name=HEAD_NAME).collect()
    note = "White is a weight of 0, and dark blue of 1."
    if len(heads) < len(table):
        note += f"\nThe {len(heads)} heads of {len(table)} that weigh one token most, other than the first."

    if len(positions) == 1:
        title = f"prompt {first_row}, as position {positions[0]} attends"
        return [[_weights(shown, list(shown["name"]), "layer.head", key_names, title, note)]]
    panels: list[Panel] = []
    for (name,), of_head in shown.partition_by("name", as_dict=True).items():
        row_names = [key_names[position] for position in of_head["position"]]
        title = f"prompt {first_row}, head {name}"
        panels.append(_weights(of_head, row_names, "attending token", key_names, title, note))
    return [panels[start : start + _PATTERNS_IN_A_ROW] for start in range(0, len(panels), _PATTERNS_IN_A_ROW)]


def _weights(
    rows: pl.DataFrame, row_names: Sequence[str], down: str, key_names: Sequence[str], title: str, note: str
) -> Panel:
    """Draws each row's `weights` as a line of shades. `down` says what the rows are, and `note` is the figure's."""
    grid: NDArray[np.float64] = np.full((len(rows), len(key_names)), np.nan)  # a later token has no weight
    for line, weights in zip(grid, rows["weights"], strict=True):
        line[: len(weights)] = weights.to_numpy()
    named_rows = _named_places(len(row_names))
    named_keys = _named_places(len(key_names))

    def draw(axes: Axes) -> None:
        axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        axes.set_facecolor("0.85")
        axes.set_xticks(named_keys, [charts.label(key_names[key], 16) for key in named_keys], rotation=90, fontsize=7)
        axes.set_yticks(named_rows, [charts.label(row_names[row], 16) for row in named_rows], fontsize=7)
        axes.set(xlabel="attended token", ylabel=down)
        axes.set_title(charts.label(title), loc="left")
        axes.figure.supxlabel(note, fontsize=7, color="dimgrey")

    width = max(1.4 + _INCHES_PER_NAME * len(named_keys), 4)
    return Panel(draw, width=width, height=max(1.4 + _INCHES_PER_NAME * len(named_rows), 2.2))


def _named_places(count: int) -> range:
    return range(0, count, math.ceil(count / _MOST_NAMED_TOKENS))
