"""The trie of the tokens that the KV pool holds.

A node is keyed by its parent, its token, and the edits that acted on that token. So a path from the root stands for
everything that shaped a token's keys and values, and whoever finds the path may use them.

A token's node has one slot, with room for its keys and values at every layer. An unsteered token may also have its
hidden states in the pool, for steered rows to fork from. Those take a few more slots, in a child with the key STATES.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence

from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.planner.indices import NO_LAYER
from steerline_server.engines.tokens import Ids

STATES = "states"


class Node:
    __slots__ = ("children", "key", "last_layer", "parent", "pins", "slots")

    def __init__(self, parent: "Node | None" = None, key: Hashable = None) -> None:
        self.parent = parent  # None for the root, which stands for no token
        self.key = key  # among its parent's children
        self.children: dict[Hashable, Node] = {}
        self.slots: Sequence[int] = ()  # none until the batch that computes the node has written them
        self.last_layer = NO_LAYER  # that its slots are filled up to. A call that reads early layers stops there.
        self.pins = 0  # how many holds batches and generations have on it. A pinned node is never evicted.

    @property
    def slot(self) -> int:
        """The one slot of a token's node, which has been filled."""
        return self.slots[0]

    def path(self, keys: Iterable[Hashable], last_layer: int) -> list["Node"]:
        """Returns the descendants with these keys, for as long as they exist and are filled up to that layer."""
        path = []
        node = self
        for key in keys:
            child = node.children.get(key)
            if child is None or child.last_layer < last_layer:
                break
            path.append(child)
            node = child
        return path


def token_keys(tokens: Ids, case: Case, prompt_length: int, positions: range) -> Iterator[Hashable]:
    """Yields the keys of the tokens at these positions. That of a token on which no edit acts is just its id."""
    coverage = cover(case, prompt_length)
    for run, edit_places in coverage.runs(positions.start, positions.stop):
        effects = tuple(case[place].effect for place in edit_places)
        for token in tokens[run.start : run.stop]:
            yield (token, effects) if effects else token
