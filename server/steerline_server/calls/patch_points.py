"""The points of one pair's grid: which sites and tokens each patches, and how its row names it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import model_layers
from steerline_data.patching import GridPoint, Match
from steerline_data.sites import Site
from steerline_data.specs import PatchSpec
from steerline_server.engines.base import ModelInfo


class GridAxes:
    """What all pairs of a call have in common: the sites that may be patched, and which of that has an axis."""

    def __init__(self, model: ModelInfo, spec: PatchSpec) -> None:
        self.names = ("cell", *spec.by) if spec.cells else tuple(spec.by)  # in the order in which points are sorted
        self.part_axis = next((axis for axis in ("head", "neuron") if axis in spec.by), None)
        sites = model.sites(spec.layers, spec.site, spec.heads)
        self.component = sites[0].component
        self.layers: Sequence[int] = [site.layer for site in sites]
        # The heads or neurons that are patched. Empty where the site is patched whole.
        self.parts: tuple[int, ...] | range = sites[0].heads
        if self.part_axis and not self.parts:
            model.check_alike(sites, model.parts_of)
            self.parts = range(model.heads_at(sites[0]))

        self.cells: dict[str, list[Site]] = {}
        for name, heads in spec.cells.items():
            with error_context(f"cell {name!r}"):
                model_layers(sorted({layer for layer, _ in heads}), model.layers)
                self.cells[name] = [model.site(layer, spec.site, (head,)) for layer, head in heads]
        if self.cells:
            self.layers = sorted({site.layer for sites in self.cells.values() for site in sites})

        self.chosen = spec.points  # if there are any, only these points are run
        for point in self.chosen:
            self._check(point)
        if self.chosen and "layer" in self.names:
            self.layers = sorted({point.layer for point in self.chosen if point.layer is not None})
        self.widths = [model.width(Site(layer, self.component)) for layer in self.layers]

    def members(self, axis: str) -> Sequence[int] | Sequence[str]:
        """Returns what lies along any axis but that of the positions, which differ from pair to pair."""
        if axis == "cell":
            return list(self.cells)
        return self.layers if axis == "layer" else self.parts

    def _check(self, point: GridPoint) -> None:
        places = point.describe()
        given_axes = ["position" if axis == "span" else axis for axis in places]
        if sorted(given_axes) != sorted(self.names):
            raise SteerlineError(f"the point {places} must have one field for each of the grid's axes, {self.names}")
        for axis in self.names:
            if axis != "position" and places[axis] not in self.members(axis):
                raise SteerlineError(f"the point {places} is not in the grid, which has no such {axis}")


class Point(NamedTuple):
    """What one point patches: one of what is an axis of the grid, and all of what is not."""

    sites: Sequence[Site]  # each has at most one head or neuron
    matches: Sequence[Match]


class PairPoints:
    """A grid may have a point for each neuron at each position, so the points are kept as arrays."""

    def __init__(self, axes: GridAxes, matches: Sequence[Match]) -> None:
        self._axes = axes
        self._matches = matches
        self._chosen: list[list[int]] = []  # for each chosen point that the pair has, its place along each axis
        for point in axes.chosen:
            if "position" not in axes.names or self._place_of_match(point) is not None:
                self._chosen.append([self._place_along(axis, point) for axis in axes.names])
        self.shape = [len(matches) if axis == "position" else len(axes.members(axis)) for axis in axes.names]
        self.count = len(self._chosen) if axes.chosen else math.prod(self.shape)

    def __iter__(self) -> Iterator[Point]:
        axes = self._axes
        along = self._places()
        for point in range(self.count):
            place = {axis: int(places[point]) for axis, places in along.items()}
            matches = [self._matches[place["position"]]] if "position" in place else self._matches
            if "cell" in place:
                yield Point(list(axes.cells.values())[place["cell"]], matches)
                continue
            layers = [axes.layers[place["layer"]]] if "layer" in place else axes.layers
            parts = [axes.parts[place[axes.part_axis]]] if axes.part_axis else axes.parts
            if parts:
                yield Point([Site(layer, axes.component, (part,)) for layer in layers for part in parts], matches)
            else:
                yield Point([Site(layer, axes.component) for layer in layers], matches)

    def matches_in_use(self) -> Sequence[Match]:
        """Returns the matches that some point patches, in order."""
        if not self._axes.chosen or "position" not in self._axes.names:
            return self._matches
        return [self._matches[place] for place in np.unique(self._places()["position"])]

    def labels(self, run: str, spell: Callable[[int], str]) -> pa.Table:
        """Returns the columns that name the prompt's own run, its source's, and then each point.

        `spell` gives the text of the prompt's token at a position.
        """
        columns = {"run": pa.repeat(run, self.count), "site": pa.repeat(self._axes.component, self.count)}
        for axis, places in self._places().items():
            if axis == "position":
                positions = [match.position for match in self._matches]
                columns["position"] = pa.array(positions).take(places)
                columns["token"] = pa.array(map(spell, positions)).take(places)
                columns["span"] = pa.array([match.span for match in self._matches], pa.string()).take(places)
            else:
                columns[axis] = pa.array(self._axes.members(axis)).take(places)
        more = [field for field in (schemas.CELL, schemas.NEURON) if field.name in columns]
        schema = pa.schema([*schemas.GRID_POINT, *more])
        points = {field.name: columns.get(field.name, pa.nulls(self.count)).cast(field.type) for field in schema}
        own_runs = pa.Table.from_pylist([{"run": "prompt"}, {"run": "source"}], schema)
        return pa.concat_tables([own_runs, pa.table(points, schema)])

    def _places(self) -> dict[str, NDArray[np.int64]]:
        """Returns, for each axis, every point's place along it."""
        axis_count = len(self._axes.names)
        if self._axes.chosen:
            by_axis = np.array(self._chosen, np.int64).reshape(self.count, axis_count).T
        else:
            by_axis = np.indices(self.shape).reshape(axis_count, self.count)
        return dict(zip(self._axes.names, by_axis, strict=True))

    def _place_along(self, axis: str, point: GridPoint) -> int:
        if axis != "position":
            return self._axes.members(axis).index(getattr(point, axis))
        place = self._place_of_match(point)
        assert place is not None
        return place

    def _place_of_match(self, point: GridPoint) -> int | None:
        for place, match in enumerate(self._matches):
            if match.span == point.span and point.position in (None, match.position):
                return place
        return None
