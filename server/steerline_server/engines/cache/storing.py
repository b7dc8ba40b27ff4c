"""Choosing what a planned batch leaves in the KV pool, and taking slots for it.

A generation's tokens are always stored, since its next step needs them. Other items' tokens are stored as far as the
batch's allowance goes: the unsteered ones of every item, and the steered ones of an item that has only one case. A
sweep's steered rows are too many, and are seldom asked for again.

To store a token, the batch *claims* its node in the trie. That pins the node, and takes new slots for it unless it is
filled far enough already. The rows then write to those slots as the layers run.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from steerline_server.engines.cache.holdings import Holdings
from steerline_server.engines.cache.lookup import Found
from steerline_server.engines.cache.pool_stream import PoolStream
from steerline_server.engines.cache.transfers import SlotCopy, Transfers
from steerline_server.engines.cache.trie import STATES, token_keys
from steerline_server.engines.items import Item
from steerline_server.engines.planner.indices import NO_LAYER, NO_ROW
from steerline_server.engines.planner.plan import Plan, Version

# A claim may hold twice a node's slots: the ones that it has, which stop at too low a layer, and new ones.
_OLD_AND_NEW = 2


class PlannedItem(NamedTuple):
    item: Item
    found: Found
    versions: list[Version]  # as in the plan: the unsteered one first

    @property
    def positions(self) -> range:
        """Those of the tokens in each version."""
        start = self.found.prefix.first_planned
        return range(start, start + len(self.versions[0].rows))


class _Writer(NamedTuple):
    """The version that stands for an item's tokens in some layers, and so writes their keys and values there."""

    rows: list[int]
    first_layer: int
    last_layer: int  # inclusive


class Storing:
    def __init__(self, holdings: Holdings, transfers: Transfers, plan: Plan, layers: int, state_slots: int) -> None:
        """A token's hidden states take `state_slots` slots."""
        self._holdings = holdings
        self._transfers = transfers
        self._layers = layers
        self._state_slots = state_slots
        self._last_kv: list[int] = plan.last_kv.tolist()
        self._last_output: list[int] = plan.last_output.tolist()

    def store_generation(self, planned: PlannedItem, stream: PoolStream) -> None:
        self._store_under_case(planned, stream.keys(planned.item.tokens, planned.positions), has_promise=True)

    def store_steered(self, planned: PlannedItem) -> None:
        item = planned.item
        keys = token_keys(item.tokens, item.cases[0], item.prompt_length, planned.positions)
        self._store_under_case(planned, keys, has_promise=False)

    def store_unsteered(self, planned: PlannedItem) -> None:
        """Stores the unsteered rows that follow the item's cached ones, each up to the last layer that it runs to."""
        parent = planned.found.unsteered_end
        if parent is None:  # its rows follow steered tokens, and so are not what the unsteered model computes
            return
        prefix = planned.found.prefix
        tokens = planned.item.tokens[len(prefix.base) :]
        already_cached = len(prefix.base) - prefix.first_planned  # of the version's tokens
        rows = planned.versions[0].rows[already_cached:].tolist()
        # A caller that has been given the states is unlikely to need them again, and they would crowd out much else.
        stores_states = not any(readout.gives_states for readout in planned.item.readouts)
        most_slots = _OLD_AND_NEW * (1 + self._state_slots)

        for token, row in zip(tokens, rows, strict=False):  # the rows stop at the last token that is read
            last_kv = self._last_kv[row]
            if last_kv == NO_LAYER or not self._holdings.has_room(most_slots):
                return
            claim = self._holdings.claim(parent, token, last_kv, slot_count=1)
            if claim.new_slots:
                self._transfers.kv_writes.add(row, claim.new_slots[0], 0, last_kv)
            last_output = self._last_output[row]
            if stores_states and last_output != NO_LAYER:
                states = self._holdings.claim(claim.node, STATES, last_output, self._state_slots)
                if states.new_slots:
                    self._transfers.state_writes.add(row, states.new_slots, last_output)
            parent = claim.node

    def _store_under_case(self, planned: PlannedItem, keys: Iterable[Hashable], has_promise: bool) -> None:
        """Stores the item's planned tokens as its case steers them. `keys` has each one's key in the trie."""
        # For an item with one case, the planner runs all of these tokens up to this layer, whatever is read of them.
        last_layer = planned.item.last_layer(self._layers)
        writers = _writers(planned.versions, last_layer)
        parent = planned.found.steered_end
        for position, key in zip(planned.positions, keys, strict=True):
            if not has_promise and not self._holdings.has_room(_OLD_AND_NEW):
                return
            claim = self._holdings.claim(parent, key, last_layer, slot_count=1)
            if claim.new_slots:
                self._write_token(planned, position, writers, claim.new_slots[0])
            parent = claim.node

    def _write_token(self, planned: PlannedItem, position: int, writers: list[_Writer], slot: int) -> None:
        prefix = planned.found.prefix
        for writer in writers:
            row = writer.rows[position - prefix.first_planned]
            if row == NO_ROW:
                # The token has not forked yet, so its unsteered slot has the right keys and values from layer 0 up to
                # here. If an earlier version has asked for a copy of the lower layers, the overlap does no harm.
                self._transfers.copies.append(SlotCopy(int(prefix.base[position]), slot, writer.last_layer))
            else:
                self._transfers.kv_writes.add(row, slot, writer.first_layer, writer.last_layer)


def _writers(versions: list[Version], last_layer: int) -> list[_Writer]:
    """Shares out the layers up to `last_layer`. A version has those after its own fork, up to the next one's."""
    next_forks = [version.fork_layer for version in versions[1:]]
    writers = []
    for version, next_fork in zip(versions, [*next_forks, last_layer], strict=True):
        writer = _Writer(version.rows.tolist(), version.fork_layer + 1, min(next_fork, last_layer))
        if writer.first_layer <= writer.last_layer:
            writers.append(writer)
    return writers
