"""A circuit's picture, read back from the figure."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
from matplotlib.patches import FancyBboxPatch, PathPatch

from steerline_data.circuits.circuit import Circuit
from steerline_data.circuits.folder import Description
from steerline_data.circuits.layout import Box, Line, lay_out
from steerline_data.circuits.ranking import checked_edges
from steerline_data.errors import SteerlineError

DESCRIPTION = Description(
    model=r"$\broken{$",
    revision="",
    architecture="llama",
    dtype="float32",
    layers=12,
    heads=6,
    kv_heads=2,
    method="integrated",
    choices=[],
    values=[],
    template_options={},
    bos=False,
    input_hash="",
    skipped={},
)
RUNS = pl.DataFrame({"row": 0, "id": "0", "edges": [0, 2], "measure": "m", "prompt": 1.0, "source": 5.0})


def circuit_of(edges):
    frame = pl.DataFrame(edges, schema=["source", "target", "input", "score"], orient="row")
    return Circuit(checked_edges(frame), RUNS.with_columns(circuit=pl.Series([1.0, 4.0])), DESCRIPTION)


def boxes_and_lines(figure):
    """Returns each node's box by its label, and each line with the names of its ends."""
    graph = figure.axes[0]
    outlines = [patch.get_bbox() for patch in graph.patches if isinstance(patch, FancyBboxPatch)]
    boxes = {text.get_text(): outline for text, outline in zip(graph.texts, outlines, strict=True)}
    return boxes, [(patch.get_gid(), patch) for patch in graph.patches if isinstance(patch, PathPatch)]


def test_lines_join_their_own_nodes_and_pass_through_none():
    rng = np.random.default_rng(0)
    edges = {}
    while len(edges) < 50:
        lower, upper = sorted(rng.choice(12, 2, replace=False))
        edges[f"a{lower}.h{rng.integers(3)}", f"a{upper}.h{rng.integers(3)}", "q"] = rng.normal()
    figure = circuit_of([(*edge, score) for edge, score in edges.items()]).plot()
    boxes, lines = boxes_and_lines(figure)

    assert len(lines) == 50
    for ends, line in lines:
        lower, upper = (boxes[name] for name in ends.split(" to "))
        points = np.concatenate([curve(np.linspace(0, 1, 20)) for curve, _ in line.get_path().iter_bezier()])
        assert lower.padded(1e-6).contains(*points[0])
        assert upper.padded(1e-6).contains(*points[-1])
        assert lower.y1 < upper.y0
        assert not any(box.padded(-1e-6).count_contains(points) for box in boxes.values())
    assert not any(one.overlaps(other) for one, other in combinations(boxes.values(), 2))
    graph = figure.axes[0]
    for text in graph.texts:
        assert text.get_window_extent().transformed(graph.transData.inverted()).width < boxes[text.get_text()].width


def test_a_tree_is_laid_out_without_a_crossing():
    rng = np.random.default_rng(0)
    boxes = {str(node): Box(int(node).bit_length() - 1, 0.5) for node in rng.permutation(np.arange(1, 32))}
    lines = [Line(str(node // 2), str(node), 0.02) for node in rng.permutation(np.arange(2, 32))]
    routes = lay_out(boxes, lines).routes
    for (line, route), (other_line, other_route) in combinations(zip(lines, routes, strict=True), 2):
        if boxes[line.lower].row == boxes[other_line.lower].row:
            assert (route[0] < other_route[0]) == (route[1] < other_route[1])


def test_a_line_shows_its_score_and_input_and_a_key_value_head_is_tied_to_its_own_heads():
    edges = [("input", "a1.kv1", "k", 4.0), ("a1.h4", "logits", None, -2.0), ("a1.h2", "logits", None, 1.0)]
    boxes, lines = boxes_and_lines(circuit_of(edges).plot())
    lines = dict(lines)
    assert set(lines) == {"input to a1.kv1", "a1.h4 to logits", "a1.h2 to logits", "a1.kv1 to a1.h4"}
    assert "a1.kv1 (h3-5)" in boxes
    into_keys, negative, positive = lines["input to a1.kv1"], lines["a1.h4 to logits"], lines["a1.h2 to logits"]
    assert into_keys.get_linewidth() == 2 * negative.get_linewidth() == 4 * positive.get_linewidth()
    assert into_keys.get_linestyle() == positive.get_linestyle() != negative.get_linestyle()
    assert into_keys.get_edgecolor() != positive.get_edgecolor() == negative.get_edgecolor()


@pytest.mark.parametrize(("drawn", "mark"), [(2, "the 2 drawn: 0.75"), (1, "the 1 drawn: not measured")])
def test_the_drawn_size_has_a_faithfulness_only_if_it_was_measured(drawn, mark, tmp_path):
    without_scores = circuit_of([("input", "m0", None, None), ("m0", "logits", None, None)])
    figure = without_scores.plot(tmp_path / "circuit.svg", edges=drawn)
    assert [text.get_text() for text in figure.axes[1].texts] == [mark]


@pytest.mark.parametrize("edges", [0, 201, 2.5, True])
def test_a_picture_needs_a_readable_number_of_edges(edges):
    with pytest.raises(SteerlineError, match="from 1 to 200 edges"):
        circuit_of([("input", "logits", None, 1.0)]).plot(edges=edges)
