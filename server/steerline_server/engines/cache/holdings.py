"""The nodes and slots that one batch holds in the KV pool, within its allowance."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from steerline_server.engines.cache.kv_cache import KVCache
from steerline_server.engines.cache.trie import Node


class Claim(NamedTuple):
    node: Node
    # The slots that the batch must write for it. There are none if it has the layers already, or if another of the
    # batch's items has claimed it.
    new_slots: Sequence[int]


class _Unfilled(NamedTuple):
    """What a node will be given, once the batch has written it."""

    slots: Sequence[int]
    last_layer: int


class Holdings:
    """While these are open, no other batch can evict what this one uses, or find what it has not yet filled."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._allowance = cache.batch_allowance  # in slots
        self._batch_number = cache.begin_batch()
        self._held_slots = 0  # of its pinned nodes, and those that it has taken
        self._pinned: dict[Node, None] = {}  # as a set, with each node after its parent
        self._unfilled: dict[Node, _Unfilled] = {}
        self._uncommitted: list[Node] = []  # those that it has filled

    def has_room(self, slots: int) -> bool:
        """Says whether the batch may hold so many more."""
        return self._held_slots + slots <= self._allowance and slots <= self._cache.spare

    def try_pin(self, node: Node) -> bool:
        """Pins a node that the batch has found, and says whether there was room to hold it."""
        if node in self._pinned:
            return True
        slots = len(node.slots)
        if self._held_slots + slots > self._allowance:
            return False
        # An idle node's slots count as spare, and may be what a generation's promise rests on.
        if node.pins == 0 and slots > self._cache.spare:
            return False
        self._cache.pin(node)
        self._hold_pinned(node)
        return True

    def claim(self, parent: Node, key: Hashable, last_layer: int, slot_count: int) -> Claim:
        """Pins a child that the batch computes up to `last_layer`, and takes slots for it if it lacks those layers.

        The caller has checked `has_room`, or claims for a generation, which has a promise.
        """
        node = parent.children.get(key)
        if node is None or node not in self._pinned:
            node = self._cache.pin_child(parent, key, last_layer)
            self._hold_pinned(node)
        if node.last_layer >= last_layer or node in self._unfilled:
            return Claim(node, new_slots=())
        slots = self._cache.take(slot_count)
        self._count_as_held(slot_count)
        self._unfilled[node] = _Unfilled(slots, last_layer)
        return Claim(node, slots)

    def publish(self) -> None:
        """Gives the claimed nodes their slots, so that other batches can find them."""
        for node, unfilled in self._unfilled.items():
            if self._cache.fill(node, unfilled.slots, unfilled.last_layer):
                self._uncommitted.append(node)
        self._unfilled = {}

    def commit(self) -> None:
        """Lets what has been filled stay in the pool when the batch closes."""
        self._uncommitted = []

    def close(self) -> None:
        for unfilled in self._unfilled.values():
            self._cache.free(unfilled.slots)
        # No other batch has run since `publish`, so nobody reads these, and a rerun can have their slots at once.
        for node in self._uncommitted:
            self._cache.clear(node)
        self._cache.held_by_batches -= self._held_slots
        self._cache.unpin(reversed(self._pinned))
        self._cache.end_batch(self._batch_number)

    def _hold_pinned(self, node: Node) -> None:
        self._pinned[node] = None
        self._count_as_held(len(node.slots))

    def _count_as_held(self, slots: int) -> None:
        self._held_slots += slots
        self._cache.held_by_batches += slots
