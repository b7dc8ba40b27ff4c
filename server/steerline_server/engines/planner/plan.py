"""What the planner is told of the KV pool, and the plan that it gives back.

A *row* is one token with one history and one steering. Rows form a forest. A row's history is its path from the root,
and before that perhaps a *cached prefix*: tokens whose keys and values the KV pool holds already.

An unsteered row exists from the embedding on. A steered row *forks* after some layer, as a copy of the state that it
has equalled until then. Each row is dropped after the last layer at which something needs it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from steerline_server.engines.edits.edit import Edit
from steerline_server.engines.planner.indices import Entries, Layers, Positions, Rows, Slots, Tokens, int_array

Steering = tuple[Edit, ...]  # the edits that act on one row, in order
NO_STEERING = 0  # the entry of the empty steering, in every list of steerings


class CachedPrefix(NamedTuple):
    """The pool's slots for an item's leading tokens, by position."""

    # The tokens that the pool holds under the item's only case. They need no row. Empty if it has several cases.
    steered: Slots
    # What the item's unsteered rows follow, and at least as long as `steered`. If the pool has that many of the item's
    # tokens unsteered, it is those, and the pool also has the states of any that is forked from or read. If not, it is
    # `steered` again. That is as good: an unsteered row is used only below the fork, where the two are the same.
    base: Slots

    @property
    def first_planned(self) -> int:
        """The position of the item's first token that the planner must deal with."""
        return len(self.steered)


NOTHING_CACHED = CachedPrefix(steered=int_array([]), base=int_array([]))


class Version(NamedTuple):
    """The rows that stand for an item's tokens in the layers after `fork_layer`, until its next version forks.

    The cache takes a token's keys and values for each layer from the version that stands for it there.
    """

    fork_layer: int
    # For each token from `CachedPrefix.first_planned` to the last that is read. NO_ROW where the token is still
    # unsteered, and the pool has it.
    rows: Rows


@dataclass(frozen=True)
class Plan:
    """Rows are numbered depth first, so row `q` attends to row `k` exactly when `k <= q < subtree_end[k]`."""

    # Each of these is [rows].
    token: Tokens
    position: Positions
    parent: Rows  # NO_ROW for a root
    subtree_end: Rows  # the first row after the row's descendants
    prefix: Entries  # the entry in `prefixes` of the cached tokens before the row's root, or NO_ENTRY
    fork_layer: Layers  # after which the row first exists; EMBEDDING if it does from the start
    source: Rows  # the row that it starts as a copy of, or NO_ROW
    source_slot: Slots  # or the slot of the cached token whose state it starts as; or NO_SLOT
    steering: Entries  # of `steerings`
    last_output: Layers  # the last layer whose output for this row is used; NO_LAYER, which is -1, for none
    last_kv: Layers  # the same for its keys and values. It is `last_output` or, if the row ends as KV-only, one more.

    prefixes: list[Slots]  # each by position. The rows that follow one prefix are consecutive.
    steerings: list[Steering]
    reads: list[list[Rows]]  # for each item and each of its readouts: [cases, the readout's sites, its tokens]
    versions: list[list[Version]]  # for each item: the unsteered one and, if it has only one case, one for each stage

    @property
    def row_count(self) -> int:
        return len(self.token)
