"""The vectors that one tab can steer along, by name."""

from collections.abc import Iterable, Iterator
from itertools import count

import numpy as np

import steerline as sl

DEFAULT_SITE = "resid_post"
MOST_VECTORS = 100  # of a tab's own
_ROUNDING = 1e-4  # of a row's norm


class Library:
    """Has the server's own vectors, and those that were found or uploaded here. Each of the latter is a set of one."""

    def __init__(self, info: sl.Info) -> None:
        self._layers_on_server = info.vectors
        self._own: dict[str, sl.Vectors] = {}

    @property
    def names(self) -> list[str]:
        return [*self._own, *self._layers_on_server]

    def name_for(self, vectors: sl.Vectors) -> str:
        """Returns the name under which a set of one would be kept: `name-2`, if another vector has its own."""
        return next(name for name in _possible_names(vectors) if self._can_have(name, vectors))

    def add(self, vectors: sl.Vectors) -> str:
        """Keeps a set of one, and returns its name here."""
        name = self.name_for(vectors)
        if name not in self._own:
            if len(self._own) == MOST_VECTORS:
                raise sl.SteerlineError(f"this tab holds {MOST_VECTORS} vectors, which is its limit; open another tab")
            self._own[name] = vectors.renamed(name)
        return name

    def is_on_server(self, name: str) -> bool:
        return name in self._layers_on_server

    def layers(self, name: str) -> list[int]:
        """Returns the layers at which the vector has a row."""
        if self.is_on_server(name):
            return self._layers_on_server[name]
        return self._own[name].layers(name)

    def middle_layer(self, name: str) -> int:
        layers = self.layers(name)
        return layers[len(layers) // 2]

    def site(self, name: str) -> str:
        if self.is_on_server(name):
            return DEFAULT_SITE
        return self._own[name].site or DEFAULT_SITE

    def sets(self, names: Iterable[str]) -> list[sl.Vectors]:
        """Returns what a call that uses these vectors must bring with it."""
        wanted = set(names)
        return [vectors for name, vectors in self._own.items() if name in wanted]

    def _can_have(self, name: str, vectors: sl.Vectors) -> bool:
        """Tells whether the name is free, or already stands for this vector."""
        if name in self._own:
            return _are_equal_but_for_rounding(self._own[name], vectors)
        return not self.is_on_server(name)


def _possible_names(vectors: sl.Vectors) -> Iterator[str]:
    [name] = vectors
    yield name
    for number in count(2):
        yield f"{name}-{number}"


def _are_equal_but_for_rounding(one: sl.Vectors, other: sl.Vectors) -> bool:
    """Takes two sets of one. The same examples give such a pair, since a server's cache changes the order of sums."""
    [rows] = one.values()  # [layers, hidden]
    [other_rows] = other.values()
    if one.site != other.site or rows.shape != other_rows.shape:
        return False
    distances = np.linalg.norm(rows - other_rows, axis=1)
    return bool((distances <= _ROUNDING * np.linalg.norm(rows, axis=1)).all())
