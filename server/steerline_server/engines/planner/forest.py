"""Arithmetic on a forest that is given by each row's parent, without a Python loop over its rows.

A path may be thousands of rows long, so nothing here climbs it a row at a time. It uses *pointer jumping*: a pass over
all rows for their parents, one for their ancestors 2 steps up, one for those 4 steps up, and so on. Each pass builds on
those before, so after the passes for 1, 2 and 4 every pair of rows up to 7 steps apart has met, exactly once.

A pass reads only values from before that pass, since indexing with an array makes a copy before anything is written.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from steerline_server.engines.planner.indices import NO_ROW, Counts, Layers, Rows


class _Jump(NamedTuple):
    """`ancestors[i]` is a fixed number of steps above `rows[i]`. Rows that are nearer to their root are left out."""

    rows: Rows
    ancestors: Rows


class RowForest:
    def __init__(self, parent: Rows) -> None:
        """`parent` is [rows], with NO_ROW for a root."""
        self._parent = parent
        self._jumps: list[_Jump] = []  # of 1, 2, 4, ... steps
        ancestor = parent
        while (ancestor != NO_ROW).any():
            rows = np.flatnonzero(ancestor != NO_ROW)
            jump = _Jump(rows, ancestor[rows])
            self._jumps.append(jump)
            twice_as_far = np.full_like(parent, NO_ROW)
            twice_as_far[rows] = ancestor[jump.ancestors]
            ancestor = twice_as_far

    @cached_property
    def subtree_sizes(self) -> Counts:
        """For each row, how many rows are in its subtree, itself included."""
        sizes = np.ones_like(self._parent)
        for jump in self._jumps:
            np.add.at(sizes, jump.ancestors, sizes[jump.rows])
        return sizes

    def largest_in_subtree(self, values: Layers) -> Layers:
        """Returns, for each row, the largest of the values of itself and its descendants."""
        largest = values.copy()
        for jump in self._jumps:
            np.maximum.at(largest, jump.ancestors, largest[jump.rows])
        return largest

    def roots(self) -> Rows:
        """Returns the root of each row's tree."""
        # After the passes for 1, 2 and 4, this is the ancestor 7 steps up or, if there is none, the root.
        highest_known = np.arange(len(self._parent))
        for jump in self._jumps:
            highest_known[jump.rows] = highest_known[jump.ancestors]
        return highest_known

    def depth_first_order(self) -> Rows:
        """Returns all rows, each followed by its descendants. Roots, and siblings, keep the order of their numbers."""
        # A row's place in that order is the sum, over itself and its ancestors, of how far each comes after its parent.
        place = self._steps_after_parent()
        for jump in self._jumps:
            place[jump.rows] += place[jump.ancestors]
        order = np.empty_like(place)
        order[place] = np.arange(len(place))
        return order

    def _steps_after_parent(self) -> Counts:
        """Between a row and its parent lie its elder siblings' subtrees. Before a root lie the earlier trees."""
        by_family = np.argsort(self._parent, kind="stable")  # the roots, then the children of each parent together
        parents = self._parent[by_family]
        sizes = self.subtree_sizes[by_family]
        size_before = sizes.cumsum() - sizes  # of all the subtrees that come earlier in `by_family`
        eldest_sibling = parents.searchsorted(parents)  # the first place in `by_family` with the same parent
        elder_siblings_size = size_before - size_before[eldest_sibling]

        steps = np.empty_like(sizes)
        steps[by_family] = np.where(parents == NO_ROW, elder_siblings_size, elder_siblings_size + 1)
        return steps
