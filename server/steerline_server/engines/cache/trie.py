"""The pool of keys and values: which token each cell holds, who is using it, and what goes first. No tensors.

A cell holds one token's keys and values for every layer. Tokens form a trie, in which a node is keyed by its parent,
its token and the edits that acted on it; so a path stands for everything that shaped the node. An unsteered token may
also have its hidden states, to fork from, in a few more cells: these are a child of its node.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence

STATES = "states"  # the key of the child that holds a token's hidden states


class Node:
    __slots__ = ("cells", "children", "key", "last_layer", "parent", "pins")

    def __init__(self, parent: "Node | None" = None, key: Hashable = None) -> None:
        self.parent, self.key = parent, key
        self.children: dict[Hashable, Node] = {}
        self.cells: Sequence[int] = ()
        self.last_layer = -1  # that the cells are filled to; none until the batch that computes them has finished
        self.pins = 0

    def path(self, keys: Iterable[Hashable], last_layer: int) -> list["Node"]:
        """The descendants with these keys, for as long as they are filled to that layer."""
        path, node = [], self
        for key in keys:
            child = node.children.get(key)
            if child is None or child.last_layer < last_layer:
                break
            path.append(node := child)
        return path


class KVCache:
    """Whoever pins a node has pinned its ancestors, and unpins it before them. So leaves are evicted first."""

    def __init__(self, capacity: int, retained: int) -> None:
        """Of `capacity` cells, at most `retained` stay filled with nodes that nobody has pinned."""
        self.capacity, self.retained = capacity, retained
        self.root = Node()
        self.promised = 0  # cells that admitted generations may still take
        self.borrowed = 0  # cells that open batches have pinned or taken, each batch counting for itself
        self.queried_tokens = self.hit_tokens = 0
        self._unpinned: OrderedDict[Node, None] = OrderedDict()  # the least recently used first
        self._idle = 0  # their cells
        self._freed: list[int] = []
        self._untouched = 0  # cells from here on have never been used, and take no physical memory on a CPU
        # Cells that were replaced, and the latest batch that may still read them.
        self._retired: deque[tuple[int, Sequence[int]]] = deque()
        self._batches: list[int] = []  # those that are open, by the order in which they began
        self._begun = 0

    @property
    def used(self) -> int:
        return self._untouched - len(self._freed)

    @property
    def spare(self) -> int:
        """The cells that can be taken or pinned without breaking a promise."""
        return self.capacity - self.used + self._idle - self.promised

    @property
    def batch_allowance(self) -> int:
        """The cells that a new batch may borrow: half of those that generations neither hold nor have been promised.

        The other half is for generations to start and grow in, while the batch runs. What other batches hold counts as
        free, since a bulk batch is planned just before the last one closes.
        """
        return min(self.spare + self.borrowed, self.capacity) // 2

    def pin(self, node: Node) -> None:
        if not node.pins and self._unpinned.pop(node, False) is None:
            self._idle -= len(node.cells)
        node.pins += 1

    def unpin(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.pins -= 1
            if not node.pins and not node.cells and not node.children:
                self._remove(node)
            elif not node.pins:
                self._unpinned[node] = None
                self._idle += len(node.cells)
        while self._idle > self.retained:
            self._evict()

    def pin_child(self, parent: Node, key: Hashable, last_layer: int) -> Node:
        """The child, pinned and made if need be. If it stops short of `last_layer` and nobody reads it, it is empty."""
        node = parent.children.get(key) or parent.children.setdefault(key, Node(parent, key))
        self.pin(node)
        if node.last_layer < last_layer and node.pins == 1:
            self.clear(node)
        return node

    def clear(self, node: Node) -> None:
        """Frees the cells of a node that the caller has pinned, and whose cells nobody else may read."""
        self.free(node.cells)
        node.cells, node.last_layer = (), -1

    def take(self, count: int) -> list[int]:
        while self.capacity - self.used < count:
            self._evict()
        cells = [self._freed.pop() for _ in range(min(count, len(self._freed)))]
        fresh = range(self._untouched, self._untouched + count - len(cells))
        self._untouched = fresh.stop
        return [*cells, *fresh]

    def free(self, cells: Iterable[int]) -> None:
        self._freed += cells

    def fill(self, node: Node, cells: Sequence[int], last_layer: int) -> bool:
        """Gives a pinned node cells that have been written, unless another batch has given it as much meanwhile."""
        if last_layer <= node.last_layer:
            self.free(cells)
            return False
        if node.cells:
            self._retired.append((self._begun, node.cells))
        node.cells, node.last_layer = cells, last_layer
        return True

    def begin_batch(self) -> int:
        self._begun += 1
        self._batches.append(self._begun)
        return self._begun

    def end_batch(self, batch: int) -> None:
        self._batches.remove(batch)
        while self._retired and (not self._batches or self._retired[0][0] < self._batches[0]):
            self.free(self._retired.popleft()[1])

    def _evict(self) -> None:
        node, _ = self._unpinned.popitem(last=False)
        self._idle -= len(node.cells)
        self._remove(node)

    def _remove(self, node: Node) -> None:
        assert node.parent is not None and not node.children
        self.free(node.cells)
        del node.parent.children[node.key]
