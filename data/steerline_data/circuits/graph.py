"""Drawing a circuit's strongest edges, with the layers from bottom to top. Lengths are in inches."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import polars as pl
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path
from matplotlib.typing import LineStyleType

from steerline_data.circuits.layout import Box, Line, PlacedBox, lay_out
from steerline_data.edges import Node, NodeKind

_POINTS_PER_INCH = 72
_THINNEST = 0.8  # points
_THICKEST = 8.0
_PLAIN = 1.2  # of a line that has no score
_BOX_HEIGHT = 0.19
_LEAST_GAP = 0.2  # between two rows of boxes
_GREATEST_GAP = 1.0
_LEAST_SLOPE = 0.4  # of a line in a gap, unless that would take a greater one. Flat lines run into each other.
_WIDTH_OF_A_LETTER = 0.068
_MARGIN = 0.1  # around the graph, and beside a label in its box
_DASHED = (0, (2.5, 1.2))
_DOTTED = (0, (1, 1.5))
_GREY = "#8c8c8c"
_COLOUR_OF_INPUT = {"q": "#e69f00", "k": "#009e73", "v": "#0072b2"}
_FILLS: dict[NodeKind, str] = {
    "input": "#dddddd",
    "kv head": "#f3e3ee",
    "head": "white",
    "mlp": "#fdf6d8",
    "logits": "#dddddd",
}
_ORDER_IN_A_LAYER: tuple[NodeKind, ...] = ("kv head", "head", "mlp")


class _Stroke(NamedTuple):
    """An edge, or the tie from a key-value head to a head that reads it."""

    lower: str
    upper: str
    points: float  # its width
    colour: str
    style: LineStyleType


class Graph:
    """Some edges, laid out. It takes axes of its `width` and `height`."""

    def __init__(self, edges: pl.DataFrame, heads_in_a_group: int) -> None:
        """`heads_in_a_group` is how many heads share a key-value head."""
        self._edges = edges
        self._heads_in_a_group = heads_in_a_group
        names = pl.concat([edges["source"], edges["target"]]).unique(maintain_order=True)
        self._nodes = {name: Node.named(name) for name in names}
        self._ties = self._ties_to_heads()
        self._strokes = [*_strokes_of(edges), *self._ties]

        heights = sorted({_height(node) for node in self._nodes.values()})
        boxes = {}
        for name, node in self._nodes.items():
            label_width = len(self._label(node)) * _WIDTH_OF_A_LETTER + _MARGIN
            boxes[name] = Box(heights.index(_height(node)), label_width)
        lines = [Line(stroke.lower, stroke.upper, stroke.points / _POINTS_PER_INCH) for stroke in self._strokes]
        self._layout = lay_out(boxes, lines)
        self.width = self._layout.width + 2 * _MARGIN
        self._row_middles = self._spaced_rows(len(heights))
        self.height = self._row_middles[-1] + _BOX_HEIGHT + 2 * _MARGIN

    def draw(self, axes: Axes) -> None:
        axes.set_axis_off()
        bottom = -_BOX_HEIGHT / 2 - _MARGIN
        axes.set(xlim=(-_MARGIN, self.width - _MARGIN), ylim=(bottom, bottom + self.height))
        for stroke, route in zip(self._strokes, self._layout.routes, strict=True):
            path = _path(route, self._row_middles[self._layout.boxes[stroke.lower].row :])
            line = PathPatch(path, fill=False, color=stroke.colour, linewidth=stroke.points, linestyle=stroke.style)
            line.set(alpha=0.85, gid=f"{stroke.lower} to {stroke.upper}")
            axes.add_patch(line)
        for name, node in self._nodes.items():
            box = self._layout.boxes[name]
            _draw_node(axes, box, self._row_middles[box.row], self._label(node), _FILLS[node.kind])

    def legend(self) -> list[Line2D]:
        """Returns a sample of each kind of line."""
        samples = [_sample(f"into a head's {name}", colour) for name, colour in _COLOUR_OF_INPUT.items()]
        samples.append(_sample("into an MLP or the logits", _GREY))
        if any(node.kind == "kv head" for node in self._nodes.values()):
            samples.append(_sample("shared keys and values, to a head", "black", _PLAIN, _DOTTED))
        strengths = self._edges["score"].abs().drop_nulls().to_list()
        if strengths:
            samples.append(_sample("positive: towards the source", "black"))
            samples.append(_sample("negative: away from it", "black", style=_DASHED))
            for strength in sorted({max(strengths), min(strengths)}, reverse=True):
                samples.append(_sample(f"a score of ±{strength:.2g}", "black", _points(strength, max(strengths))))
        return samples

    def _spaced_rows(self, row_count: int) -> list[float]:
        """Returns the y of each row. Rows are further apart where a line between them goes far sideways."""
        gaps = [_LEAST_GAP] * (row_count - 1)  # above each row
        for stroke, route in zip(self._strokes, self._layout.routes, strict=True):
            for row, (x_below, x_above) in enumerate(pairwise(route), self._layout.boxes[stroke.lower].row):
                wanted = min(_LEAST_SLOPE * abs(x_above - x_below), _GREATEST_GAP)
                gaps[row] = max(gaps[row], wanted)
        return list(accumulate((gap + _BOX_HEIGHT for gap in gaps), initial=0.0))

    def _ties_to_heads(self) -> list[_Stroke]:
        ties = []
        for name, node in self._nodes.items():
            if node.kind == "kv head":
                readers = [Node("head", node.layer, head).name for head in self._group(node)]
                drawn = [reader for reader in readers if reader in self._nodes]
                ties += [_Stroke(name, reader, _PLAIN, "black", _DOTTED) for reader in drawn]
        return ties

    def _group(self, kv_head: Node) -> range:
        """Returns the heads that read a key-value head."""
        assert kv_head.head is not None
        return range(kv_head.head * self._heads_in_a_group, (kv_head.head + 1) * self._heads_in_a_group)

    def _label(self, node: Node) -> str:
        if node.kind != "kv head":
            return node.name
        heads = self._group(node)
        return f"{node.name} (h{heads[0]}-{heads[-1]})"


def _height(node: Node) -> tuple[float, int]:
    """Returns a key by which the nodes sort from the bottom of the picture to its top."""
    if node.layer is None:
        return (-1 if node.kind == "input" else float("inf"), 0)
    return (node.layer, _ORDER_IN_A_LAYER.index(node.kind))


def _strokes_of(edges: pl.DataFrame) -> list[_Stroke]:
    scores = edges["score"].fill_null(0).to_list()
    strongest = max(map(abs, scores))
    strokes = []
    for edge, score in zip(edges.iter_rows(named=True), scores, strict=True):
        colour = _COLOUR_OF_INPUT.get(edge["input"], _GREY)
        style: LineStyleType = _DASHED if score < 0 else "solid"
        strokes.append(_Stroke(edge["source"], edge["target"], _points(abs(score), strongest), colour, style))
    return strokes


def _points(strength: float, strongest: float) -> float:
    """Returns a line's width, which is in proportion to its absolute score unless it would be too thin to see."""
    if not strongest:  # as for edges that were given without scores
        return _PLAIN
    return max(_THICKEST * strength / strongest, _THINNEST)


def _path(route: Sequence[float], row_middles: Sequence[float]) -> Path:
    """Returns a line that rises straight through each row's band of boxes, and curves only between the bands."""
    vertices = [(route[0], row_middles[0] + _BOX_HEIGHT / 2)]
    codes = [Path.MOVETO]
    for row, (x_below, x_above) in enumerate(pairwise(route)):
        start = row_middles[row] + _BOX_HEIGHT / 2
        end = row_middles[row + 1] - _BOX_HEIGHT / 2
        middle = (start + end) / 2
        vertices += [(x_below, start), (x_below, middle), (x_above, middle), (x_above, end)]
        codes += [Path.LINETO, Path.CURVE4, Path.CURVE4, Path.CURVE4]
    return Path(vertices, codes)


def _draw_node(axes: Axes, box: PlacedBox, y: float, label: str, fill: str) -> None:
    corner = (box.x - box.width / 2, y - _BOX_HEIGHT / 2)
    outline = FancyBboxPatch(corner, box.width, _BOX_HEIGHT, "round,pad=0,rounding_size=0.03")
    outline.set(facecolor=fill, edgecolor="#333333", linewidth=0.7, zorder=2)
    axes.add_patch(outline)
    axes.text(box.x, y, label, ha="center", va="center_baseline", fontsize=8)


def _sample(label: str, colour: str, points: float = 2, style: LineStyleType = "solid") -> Line2D:
    return Line2D([], [], label=label, color=colour, linewidth=points, linestyle=style, solid_capstyle="butt")
