"""Phase 2: makes the unsteered rows. Items that start with the same tokens get the same rows for them.

An item's tokens fall into three runs, any of which may be empty:

    in `prefix.steered`    only in `prefix.base`    in neither
    a cached row for the   a cached row each        a row each, to be computed
    last, to be followed

One kind of row here is steered after all. A decode step whose token no other item has would save nothing by a fork. So
its one row takes all of its edits from the start, as its `own_steering`. (A decode step's `prefix.base` is its
`prefix.steered`, so that row has the steered history.) For any other item, `own_steering` is the empty one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steerline_server.engines.planner.draft import Draft
from steerline_server.engines.planner.indices import EMBEDDING, NO_ROW, NO_SLOT, Slots, int_array
from steerline_server.engines.planner.plan import NO_STEERING
from steerline_server.engines.planner.stages import StagedItem
from steerline_server.engines.tokens import Ids


class ItemRows(NamedTuple):
    """One item's rows of the draft."""

    cached_before_first: int  # what its steered rows follow: the row of the last token of `prefix.steered`, or NO_ROW
    own_tokens: list[int]  # from the first planned one on
    continuation_tokens: list[int]  # those that its tree of continuations adds


class UnsteeredRows(NamedTuple):
    draft: Draft
    of_item: list[ItemRows]
    # For each cached row, slots by position. `slots[: position + 1]` are its history and itself; ignore any others.
    cached_slots: dict[int, Slots]


def make_unsteered_rows(items: Sequence[StagedItem]) -> UnsteeredRows:
    builder = _RowBuilder()
    of_item = [_item_rows(builder, staged) for staged in items]
    return UnsteeredRows(builder.draft(), of_item, builder.cached_slots)


def _item_rows(builder: "_RowBuilder", staged: StagedItem) -> ItemRows:
    tokens = staged.item.tokens
    prefix = staged.prefix
    end_of_steered = builder.cached_row(prefix.steered, tokens, position=len(prefix.steered) - 1)
    end_of_base = builder.cached_row(prefix.base, tokens, position=len(prefix.base) - 1)

    only_in_base = range(len(prefix.steered), len(prefix.base))
    own = [builder.cached_row(prefix.base, tokens, position) for position in only_in_base]
    own += builder.rows_after(end_of_base, tokens[len(prefix.base) :], staged.own_steering)

    tree = staged.item.tree
    node_rows = [own[-1]]  # node 0 is the item's last own token
    for token, parent_node in zip(tree.added_tokens, tree.parents[1:], strict=True):
        node_rows += builder.rows_after(node_rows[parent_node], (token,), staged.own_steering)
    return ItemRows(end_of_steered, own_tokens=own, continuation_tokens=node_rows[1:])


class _RowBuilder:
    """Gives the row that was made before whenever the same one is asked for again."""

    def __init__(self) -> None:
        self.cached_slots: dict[int, Slots] = {}
        self._cached_rows: dict[int, int] = {}  # by slot
        self._computed_rows: dict[tuple[int, int, int], int] = {}  # by parent, token and steering
        # Each of these has an entry for each row.
        self._token: list[int] = []
        self._position: list[int] = []
        self._parent: list[int] = []
        self._steering: list[int] = []
        self._slot: list[int] = []

    def cached_row(self, slots: Slots, tokens: Ids, position: int) -> int:
        """Returns the row of the token at this position of a cached prefix. Before position 0, there is NO_ROW."""
        if position < 0:
            return NO_ROW
        slot = int(slots[position])
        if slot not in self._cached_rows:
            # It is a root, and has no steering: its history and whatever steered it are in the slots already.
            row = self._new_row(tokens[position], position, NO_ROW, NO_STEERING, slot)
            self._cached_rows[slot] = row
            self.cached_slots[row] = slots
        return self._cached_rows[slot]

    def rows_after(self, parent: int, tokens: Ids, steering: int) -> list[int]:
        """Returns the rows of these tokens, each of which follows the one before. The first follows `parent`."""
        first_position = 0 if parent == NO_ROW else self._position[parent] + 1
        rows = []
        for position, token in enumerate(tokens, first_position):
            key = (parent, token, steering)
            row = self._computed_rows.get(key)
            if row is None:
                row = self._new_row(token, position, parent, steering, NO_SLOT)
                self._computed_rows[key] = row
            rows.append(row)
            parent = row
        return rows

    def draft(self) -> Draft:
        count = len(self._token)
        return Draft(
            token=int_array(self._token),
            position=int_array(self._position),
            parent=int_array(self._parent),
            fork_layer=np.full(count, EMBEDDING),
            source=np.full(count, NO_ROW),
            steering=int_array(self._steering),
            slot=int_array(self._slot),
        )

    def _new_row(self, token: int, position: int, parent: int, steering: int, slot: int) -> int:
        self._token.append(token)
        self._position.append(position)
        self._parent.append(parent)
        self._steering.append(steering)
        self._slot.append(slot)
        return len(self._token) - 1
