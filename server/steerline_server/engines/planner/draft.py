"""The rows that the planner has made so far, numbered in the order in which it made them."""

from dataclasses import dataclass

import numpy as np

from steerline_server.engines.planner.indices import NO_SLOT, Entries, Layers, Mask, Positions, Rows, Slots, Tokens


@dataclass(frozen=True)
class Draft:
    """Each array is [rows], and means what it does in a `Plan`.

    A token that the KV pool holds has a *cached row* here, so that a parent or a source is always a row. A cached row
    is a root, and is never computed. The last phase takes the cached rows out.
    """

    token: Tokens
    position: Positions
    parent: Rows  # NO_ROW for a root
    fork_layer: Layers  # EMBEDDING for a row that does not fork
    source: Rows  # NO_ROW for a row that does not fork
    steering: Entries  # of the batch's steerings
    slot: Slots  # of a cached row; NO_SLOT for any other

    @property
    def row_count(self) -> int:
        return len(self.token)

    @property
    def is_cached(self) -> Mask:
        return np.not_equal(self.slot, NO_SLOT)

    def with_forks(self, source: Rows, fork_layer: Layers, parent: Rows, steering: Entries) -> "Draft":
        """Returns a draft with more rows at its end. Each has the token and the position of its source."""
        return Draft(
            token=np.concatenate([self.token, self.token[source]]),
            position=np.concatenate([self.position, self.position[source]]),
            parent=np.concatenate([self.parent, parent]),
            fork_layer=np.concatenate([self.fork_layer, fork_layer]),
            source=np.concatenate([self.source, source]),
            steering=np.concatenate([self.steering, steering]),
            slot=np.concatenate([self.slot, np.full(len(source), NO_SLOT)]),
        )
