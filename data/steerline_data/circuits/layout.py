"""Where a graph's nodes and lines go in its picture, by Sugiyama's method. Lengths are in inches.

Every node is in a row. A line that passes a row takes a place in it, its *lane*, so that it never runs through a node.
Nodes and lanes are both *stops*. First each row's stops are put in an order with few crossings. Then they are moved
sideways, keeping that order, until the lines are as straight as they can be.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

_STARTS = 24  # random orders, each of which is then improved
_SWEEPS = 8  # from each start, up and down in turn
_SPACE_BETWEEN_LINES = 0.07
_SPACE_BESIDE_A_NODE = 0.13
# What it costs to move a line sideways by an inch, by how many of the step's two ends are lanes; and to widen it all.
_COST_OF_A_BEND = (1, 2, 8)
_COST_OF_WIDTH = 4


class Box(NamedTuple):
    """A node to be placed."""

    row: int  # counted from the bottom
    least_width: float


class Line(NamedTuple):
    """A line to be placed, from a node to one in a higher row."""

    lower: str
    upper: str
    width: float


class PlacedBox(NamedTuple):
    row: int
    x: float  # of its middle
    width: float


class Layout(NamedTuple):
    boxes: dict[str, PlacedBox]  # by the node's name
    routes: list[list[float]]  # for each line, its x in each row from its lower node's to its upper node's
    width: float


@dataclass(eq=False)
class _Stop:
    width: float
    is_lane: bool
    down: list["_Step"] = field(default_factory=list)
    up: list["_Step"] = field(default_factory=list)
    rank: int = 0  # its place in its row, from the left
    x: float = 0  # of its middle


@dataclass(eq=False)
class _Step:
    """A line's way from one row to the next. Its ports are where it meets each stop, from that stop's middle."""

    lower: _Stop
    upper: _Stop
    width: float
    lower_port: float = 0
    upper_port: float = 0


_Rows = list[list[_Stop]]


def lay_out(boxes: Mapping[str, Box], lines: Sequence[Line]) -> Layout:
    """Returns the same layout whenever it is given the same graph."""
    rows: _Rows = [[] for _ in range(max(box.row for box in boxes.values()) + 1)]
    nodes = {name: _Stop(box.least_width, is_lane=False) for name, box in boxes.items()}
    for name, node in nodes.items():
        rows[boxes[name].row].append(node)

    steps_of_lines = []
    for line in lines:
        lanes = []
        for row in range(boxes[line.lower].row + 1, boxes[line.upper].row):
            lanes.append(_Stop(line.width, is_lane=True))
            rows[row].append(lanes[-1])
        stops = [nodes[line.lower], *lanes, nodes[line.upper]]
        steps_of_lines.append([_join(lower, upper, line.width) for lower, upper in pairwise(stops)])

    rows = _in_order(rows)
    for node in nodes.values():
        _spread_ports(node)
    width = _straighten(rows)

    placed = {name: PlacedBox(boxes[name].row, node.x, node.width) for name, node in nodes.items()}
    return Layout(placed, [_route(steps) for steps in steps_of_lines], width)


def _join(lower: _Stop, upper: _Stop, width: float) -> _Step:
    step = _Step(lower, upper, width)
    lower.up.append(step)
    upper.down.append(step)
    return step


def _route(steps: Sequence[_Step]) -> list[float]:
    start = steps[0].lower.x + steps[0].lower_port
    return [start, *(step.upper.x + step.upper_port for step in steps)]


def _in_order(rows: _Rows) -> _Rows:
    """Returns the rows in the order with the fewest crossings that any sweep reaches, and ranks their stops so."""
    rng = np.random.default_rng(0)
    best = rows
    fewest = np.inf
    for _ in range(_STARTS):
        rows = [_ranked([row[place] for place in rng.permutation(len(row))]) for row in rows]
        for sweep in range(_SWEEPS):
            rows = _swept(rows, upwards=sweep % 2 == 0)
            crossings = sum(_crossings_above(row) for row in rows)
            if crossings < fewest:
                best = rows
                fewest = crossings
    return [_ranked(row) for row in best]


def _ranked(row: list[_Stop]) -> list[_Stop]:
    for rank, stop in enumerate(row):
        stop.rank = rank
    return row


def _swept(rows: _Rows, upwards: bool) -> _Rows:
    """Sorts each row in turn by the mean rank of its stops' neighbours in the row before.

    A stop that has none there keeps its place.
    """
    swept = []
    for row in rows if upwards else reversed(rows):
        pulls = {}
        for stop in row:
            neighbours = [step.lower for step in stop.down] if upwards else [step.upper for step in stop.up]
            if neighbours:
                pulls[stop] = fmean(neighbour.rank for neighbour in neighbours)
        pulled = iter(sorted(pulls, key=pulls.__getitem__))
        swept.append(_ranked([next(pulled) if stop in pulls else stop for stop in row]))
    return swept if upwards else swept[::-1]


def _crossings_above(row: Sequence[_Stop]) -> int:
    """Counts the pairs of steps that leave this row in one order, and reach the next in the other."""
    lower = np.array([stop.rank for stop in row for _ in stop.up])  # [steps]
    upper = np.array([step.upper.rank for stop in row for step in stop.up])
    return int(np.sum((lower[:, None] < lower) & (upper[:, None] > upper)))


def _spread_ports(node: _Stop) -> None:
    """Sets a node's lines side by side, in the order of their other ends, and widens the node to hold them."""
    leaving = sorted(node.up, key=lambda step: step.upper.rank)
    arriving = sorted(node.down, key=lambda step: step.lower.rank)
    for step, port in zip(leaving, _ports(leaving), strict=True):
        step.lower_port = port
    for step, port in zip(arriving, _ports(arriving), strict=True):
        step.upper_port = port
    node.width = max(node.width, _room(leaving), _room(arriving))


def _room(steps: Sequence[_Step]) -> float:
    return sum(step.width + _SPACE_BETWEEN_LINES for step in steps)


def _ports(steps: Sequence[_Step]) -> list[float]:
    return [_room(steps[:place]) + _room([step]) / 2 - _room(steps) / 2 for place, step in enumerate(steps)]


class _AtMost(NamedTuple):
    """A constraint of a linear program: the sum of some variables, each times its factor, is at most `bound`."""

    factors: dict[int, float]  # by the variable's number
    bound: float


def _straighten(rows: _Rows) -> float:
    """Gives each stop its x by a linear program (Gansner et al. 1993), and returns the width of the whole.

    The variables are each stop's x, how far each step moves sideways, and that width.
    """
    stops = [stop for row in rows for stop in row]
    steps = [step for stop in stops for step in stop.up]
    x = {stop: number for number, stop in enumerate(stops)}
    shift = {step: number for number, step in enumerate(steps, len(stops))}
    width = len(stops) + len(steps)

    constraints = []
    for row in filter(None, rows):
        constraints.append(_AtMost({x[row[0]]: -1}, -row[0].width / 2))
        constraints.append(_AtMost({x[row[-1]]: 1, width: -1}, -row[-1].width / 2))
        for left, right in pairwise(row):
            space = _SPACE_BETWEEN_LINES if left.is_lane and right.is_lane else _SPACE_BESIDE_A_NODE
            constraints.append(_AtMost({x[left]: 1, x[right]: -1}, -(left.width / 2 + space + right.width / 2)))
    costs = np.zeros(width + 1)
    costs[width] = _COST_OF_WIDTH
    for step in steps:
        between_ports = step.upper_port - step.lower_port
        constraints.append(_AtMost({x[step.upper]: 1, x[step.lower]: -1, shift[step]: -1}, -between_ports))
        constraints.append(_AtMost({x[step.upper]: -1, x[step.lower]: 1, shift[step]: -1}, between_ports))
        costs[shift[step]] = _COST_OF_A_BEND[step.lower.is_lane + step.upper.is_lane]

    matrix = sparse.dok_array((len(constraints), len(costs)))
    for number, constraint in enumerate(constraints):
        for variable, factor in constraint.factors.items():
            matrix[number, variable] = factor
    solution = optimize.linprog(costs, matrix, [constraint.bound for constraint in constraints]).x
    for stop in stops:
        stop.x = float(solution[x[stop]])
    return float(solution[width])
