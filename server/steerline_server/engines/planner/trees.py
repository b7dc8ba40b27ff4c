"""Arithmetic on a forest that is given by each row's parent, in as many array steps as its depth has bits."""

import numpy as np
from numpy.typing import NDArray

Index = NDArray[np.int64]
NONE = -1


class Trees:
    """A root has a negative parent. Roots are in the order of those, and siblings in the order of their rows."""

    def __init__(self, parent: Index) -> None:
        self._parent = parent
        self._jumps: list[tuple[Index, Index]] = []  # rows, and their ancestors 1, 2, 4, ... steps up
        up = np.append(np.maximum(parent, NONE), NONE)
        while len(below := np.flatnonzero(up >= 0)):
            self._jumps.append((below, up[below]))
            up = up[up]

    def depth_first(self) -> tuple[Index, Index]:
        """Each row's number in that order, and the size of its subtree."""
        size = np.ones_like(self._parent)
        for below, above in self._jumps:
            np.add.at(size, above, size[below])
        order = np.argsort(self._parent, kind="stable")
        parents, before = self._parent[order], size[order].cumsum() - size[order]
        eldest = np.maximum.accumulate(np.where(np.diff(parents, prepend=NONE) > 0, before, 0))
        number = np.empty_like(size)
        number[order] = np.where(parents < 0, before, before - eldest + 1)  # so far, from its parent's
        for below, above in self._jumps:
            number[below] += number[above]
        return number, size

    def of_root(self, values: Index) -> Index:
        values = values.copy()
        for below, above in self._jumps:
            values[below] = values[above]
        return values

    def raise_ancestors(self, values: Index) -> None:
        """Makes each row's value the largest in its subtree."""
        for below, above in self._jumps:
            np.maximum.at(values, above, values[below])
