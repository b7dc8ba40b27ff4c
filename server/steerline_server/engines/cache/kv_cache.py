"""The bookkeeping of the KV pool: which slots are free, which nodes of the trie may be evicted, and who may take more.

Each slot is in one of these states:

    free        it holds nothing
    idle        its node is not pinned: a later call may find it, and anyone who needs room may evict it
    pinned      a batch or a generation holds its node
    taken       a batch is writing it, and has not yet given it to a node
    retired     its node has been given better slots, but a batch that is still open may read it
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from steerline_server.engines.cache.trie import Node
from steerline_server.engines.planner.indices import NO_LAYER


class _Retired(NamedTuple):
    slots: Sequence[int]
    last_reader: int  # the number of the latest batch that had begun when they were replaced


class KVCache:
    """Whoever pins a node has pinned its ancestors, and unpins it before them. So leaves are evicted first."""

    def __init__(self, capacity: int, most_idle: int) -> None:
        """The pool has `capacity` slots. With `most_idle` at 0, nothing is kept from one call for another."""
        self.capacity = capacity
        self.most_idle = most_idle
        self.root = Node()
        # Each `PoolStream` adds its share to the first of these counts, and each batch's `Holdings` to the second.
        self.promised = 0  # slots that admitted generations have been told that they can take
        self.held_by_batches = 0  # slots that open batches have pinned or taken. One that two hold counts twice.
        # How many tokens have been looked up, and how many of them were found. The server reports both.
        self.queried_tokens = 0
        self.hit_tokens = 0

        self._idle_nodes: OrderedDict[Node, None] = OrderedDict()  # as a set, with the least recently used first
        self._idle_slots = 0
        self._freed_slots: list[int] = []
        # Slots from here on have never been used. They are taken last, since on a CPU they take no physical memory yet.
        self._first_untouched = 0
        self._retired: deque[_Retired] = deque()  # the oldest first
        self._open_batches: list[int] = []  # by number, ascending
        self._batches_begun = 0

    @property
    def keeps_prefixes(self) -> bool:
        return self.most_idle > 0

    @property
    def used(self) -> int:
        """The slots that are not free."""
        return self._first_untouched - len(self._freed_slots)

    @property
    def spare(self) -> int:
        """The slots that can be taken or pinned without breaking a promise."""
        free = self.capacity - self.used
        return free + self._idle_slots - self.promised

    @property
    def batch_allowance(self) -> int:
        """The slots that a new batch may hold: half of those that generations neither hold nor have been promised.

        The other half is for generations to start and grow in while the batch runs. What other batches hold counts as
        free here, since a bulk batch is planned just before the last one closes. So this may exceed `spare`, which a
        batch must keep to as well.
        """
        left_by_generations = min(self.spare + self.held_by_batches, self.capacity)
        return left_by_generations // 2

    def pin(self, node: Node) -> None:
        if node.pins == 0 and node in self._idle_nodes:  # a new node has no pins, and is not idle either
            del self._idle_nodes[node]
            self._idle_slots -= len(node.slots)
        node.pins += 1

    def add_child(self, parent: Node, key: Hashable) -> Node:
        """Returns a new node without slots, which the caller must pin."""
        node = Node(parent, key)
        parent.children[key] = node
        return node

    def unpin(self, nodes: Iterable[Node]) -> None:
        """Takes the nodes in an order that has each before its parent."""
        for node in nodes:
            node.pins -= 1
            if node.pins > 0:
                continue
            # A node that has been emptied must stay while it has children. It is evicted in its turn, after them.
            if node.slots or node.children:
                self._idle_nodes[node] = None
                self._idle_slots += len(node.slots)
            else:
                self._remove(node)
        while self._idle_slots > self.most_idle:
            self._evict_one()

    def take(self, count: int) -> list[int]:
        """Returns so many free slots, after evicting what it must. The caller has checked `spare`, or has a promise."""
        while self.capacity - self.used < count:
            self._evict_one()
        slots = []
        for _ in range(count):
            if self._freed_slots:
                slots.append(self._freed_slots.pop())
            else:
                slots.append(self._first_untouched)
                self._first_untouched += 1
        return slots

    def free(self, slots: Iterable[int]) -> None:
        self._freed_slots += slots

    def fill(self, node: Node, slots: Sequence[int], last_layer: int) -> bool:
        """Gives a pinned node slots that have been written up to `last_layer`, and says whether it took them.

        It does not if another batch has meanwhile given it as many layers. The slots are then freed.
        """
        if last_layer <= node.last_layer:
            self.free(slots)
            return False
        if node.slots:
            self._retired.append(_Retired(node.slots, last_reader=self._batches_begun))
        node.slots = slots
        node.last_layer = last_layer
        return True

    def clear(self, node: Node) -> None:
        """Frees the slots of a node that the caller has pinned, and whose slots nobody else may read."""
        self.free(node.slots)
        node.slots = ()
        node.last_layer = NO_LAYER

    def begin_batch(self) -> int:
        """Returns the batch's number, for `end_batch`."""
        self._batches_begun += 1
        self._open_batches.append(self._batches_begun)
        return self._batches_begun

    def end_batch(self, number: int) -> None:
        """Frees the retired slots that no batch which is still open can have found."""
        self._open_batches.remove(number)
        while self._retired:
            if self._open_batches and self._open_batches[0] <= self._retired[0].last_reader:
                break
            self.free(self._retired.popleft().slots)

    def _evict_one(self) -> None:
        node, _ = self._idle_nodes.popitem(last=False)
        self._idle_slots -= len(node.slots)
        self._remove(node)

    def _remove(self, node: Node) -> None:
        assert node.parent is not None and not node.children
        self.free(node.slots)
        del node.parent.children[node.key]
