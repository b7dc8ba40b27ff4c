"""The nodes and slots that one batch holds in the KV pool, within its allowance."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from steerline_server.engines.cache.kv_cache import KVCache
from steerline_server.engines.cache.trie import Node


class NodeClaim(NamedTuple):
    node: Node
    # The slots that the batch must write for it. There are none if it has the layers already, or if another of the
    # batch's items has claimed it.
    new_slots: Sequence[int]


class _Unfilled(NamedTuple):
    """What a node will be given, once the batch has written it."""

    slots: Sequence[int]
    last_layer: int


class Holdings:
    """No other batch can evict what this one holds, or find what it has not yet published.

    A batch pins and claims nodes, runs, publishes what it has written, commits that, and closes. It may close at any
    point, which takes back all that it has not committed.
    """

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._allowance = cache.batch_allowance  # in slots
        self._batch_number = cache.begin_batch()  # so that slots which it may read outlive their replacement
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

    def claim(self, parent: Node, key: Hashable, last_layer: int, slot_count: int) -> NodeClaim:
        """Pins a child that the batch computes up to `last_layer`, and takes slots for it if it lacks those layers.

        A token takes one slot, and its hidden states several. The caller has checked `has_room`, or claims for a
        generation, which has a promise.
        """
        node = parent.children.get(key)
        if node is None:
            node = self._cache.add_child(parent, key)
        if node not in self._pinned:
            self._cache.pin(node)
            is_about_to_be_replaced = node.slots and node.last_layer < last_layer
            if is_about_to_be_replaced and node.pins == 1:  # nobody else may be reading its old slots
                self._cache.clear(node)
            self._hold_pinned(node)
        # The first claim that takes slots for a node decides its layers. A deeper one after it only loses a saving.
        if node.last_layer >= last_layer or node in self._unfilled:
            return NodeClaim(node, new_slots=())
        slots = self._cache.take(slot_count)
        self._count_as_held(slot_count)
        self._unfilled[node] = _Unfilled(slots, last_layer)
        return NodeClaim(node, slots)

    def publish(self) -> None:
        """Gives the claimed nodes their slots, so that other batches can find them."""
        for node, unfilled in self._unfilled.items():
            # If another batch has filled the node as far meanwhile, the cache frees these slots instead.
            took_the_slots = self._cache.fill(node, unfilled.slots, unfilled.last_layer)
            if took_the_slots:
                self._uncommitted.append(node)
        self._unfilled = {}

    def commit(self) -> None:
        """Lets what has been filled stay in the pool when the batch closes."""
        self._uncommitted = []

    def close(self) -> None:
        for unfilled in self._unfilled.values():
            self._cache.free(unfilled.slots)
        # No batch has run since `publish`, and one that was planned since has been closed. So nobody reads these, and a
        # rerun can have their slots at once.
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
        self._cache.held_by_batches += slots  # from which the next batch's allowance is worked out
