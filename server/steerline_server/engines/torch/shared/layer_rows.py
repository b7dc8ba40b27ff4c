"""Which of a plan's rows are present at each point of one layer.

The shared path keeps one tensor of states, [the rows that are present, hidden], with the rows in ascending order. From
layer to layer it drops the rows that nothing needs any more, and gains those that fork.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from steerline_data.sites import KV_SITES, Component
from steerline_server.engines.planner.indices import EMBEDDING, NO_LAYER, Counts, Mask, Places, Rows
from steerline_server.engines.planner.plan import Plan


class RowSet:
    """Some of a plan's rows, as they lie in a tensor."""

    def __init__(self, is_member: Mask) -> None:
        """`is_member` is [the plan's rows]."""
        self.is_member = is_member
        self.rows: Rows = np.flatnonzero(is_member)

    def __len__(self) -> int:
        return len(self.rows)

    def places(self, rows: Rows) -> Places:
        """Counts the members before each of these rows. For a row that is a member, that is its place in the tensor.

        `rows` may include `plan.row_count`, as a subtree's end does.
        """
        return self._members_before[rows]

    @cached_property
    def _members_before(self) -> Counts:
        counts = np.zeros(len(self.is_member) + 1, np.int64)
        np.cumsum(self.is_member, out=counts[1:])
        return counts


class RowsInTurn:
    """Two sets of rows with no member in common, as they lie when all of the first come before the second."""

    def __init__(self, first: RowSet, second: RowSet) -> None:
        self._first = first
        self._second = second
        self.rows: Rows = np.concatenate([first.rows, second.rows])

    def places(self, rows: Rows) -> Places:
        """Returns the places of these members."""
        after_the_first = len(self._first) + self._second.places(rows)
        return np.where(self._first.is_member[rows], self._first.places(rows), after_the_first)


class LayerRows(NamedTuple):
    """`entering` includes `running`, which includes `attending`."""

    entering: RowSet  # those that are present before the block
    running: RowSet  # those whose keys and values the block computes
    attending: RowSet  # those that go through the whole block. The other running rows are *KV-only*.
    leaving: RowSet  # those that are present afterwards: the attending rows, and those that fork after this layer

    def at(self, component: Component) -> RowSet | RowsInTurn:
        """Returns the rows whose states a site's hook sees, in the order in which it sees them."""
        if component == "resid_pre":
            return self.entering
        if component == "resid_post":
            return self.leaving
        if component in KV_SITES:
            kv_only = RowSet(self.running.is_member & ~self.attending.is_member)
            return RowsInTurn(kv_only, self.attending)
        return self.attending


def embedded_rows(plan: Plan) -> RowSet:
    """Returns the rows that enter layer 0. A row is needed at no layer if, say, it comes after all that is read."""
    return RowSet((plan.fork_layer == EMBEDDING) & (plan.last_kv != NO_LAYER))


def layer_rows(plan: Plan, layer: int, entering: RowSet) -> LayerRows:
    """`entering` is the rows that left the layer before."""
    output_is_used = plan.last_output >= layer
    attends = entering.is_member & output_is_used
    forks = (plan.fork_layer == layer) & output_is_used
    return LayerRows(
        entering=entering,
        running=RowSet(entering.is_member & (plan.last_kv >= layer)),
        attending=RowSet(attends),
        leaving=RowSet(attends | forks),
    )
