"""A generation's hold on the KV pool. No tensors."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from steerline_server.engines.cache.trie import KVCache, Node
from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.generation import Generation
from steerline_server.engines.tokens import Ids


def token_keys(tokens: Ids, case: Case, prompt_length: int, start: int, stop: int) -> Iterator[Hashable]:
    """Each token with the edits that act on it, in their order. With its parent, that decides a node's content."""
    for span, covering in cover(case, prompt_length).runs(start, stop):
        effects = tuple(case[index].effect for index in covering)
        yield from ((tokens[at], effects) if effects else tokens[at] for at in span)


class Sliding(NamedTuple):
    """Of a token that the window has passed, only the layers of full attention need anything."""

    window: int
    per_cell: int  # such tokens fit in one cell; 0 if every layer slides


class PoolStream:
    """A generation whose keys and values are a pinned path of the pool.

    The prompt, and the answer's first window of tokens, stay whole for other calls to find. Later tokens are private,
    and are packed as the window passes them: see `KVPool.pack`.
    """

    def __init__(self, generation: Generation, cache: KVCache, layers: int, sliding: Sliding | None) -> None:
        self.generation = generation
        self._cache, self._last_layer, self._sliding = cache, layers - 1, sliding
        self.nodes: list[Node] = []
        self.cells = np.empty(generation.longest, np.int64)  # of `nodes`, then unset
        self._queried = False
        self._reserved = 0  # tokens that it has room for, in cells that it holds or has been promised
        self._promised = 0
        self._private = self._unpacked = len(self.cells)  # the first such positions
        self._private_key = object()

    def admit(self, tokens: Ids) -> bool:
        self._settle_private(len(tokens))
        reserved = self.generation.tokens_to_reserve(len(tokens))
        room = self._most_cells(reserved)
        found = self._following(tokens, len(tokens) - 1)
        if self._cache.spare < room - sum(node.pins > 0 for node in found):
            return False
        self._promise(room)
        self._reserved = reserved
        if self._cache.retained and not self._queried:
            self._cache.queried_tokens += len(tokens)
            self._cache.hit_tokens += len(found)
        self._queried = True
        self.extend(tokens, len(found))
        return True

    def grow(self, tokens: Ids) -> bool:
        if len(tokens) <= self._reserved:
            return True
        reserved = self.generation.tokens_to_reserve(len(tokens))
        more = self._most_cells(reserved) - self._most_cells(self._reserved)
        if self._cache.spare < more:
            return False
        self._promise(more)
        self._reserved = reserved
        return True

    def ready(self, tokens: Ids) -> int:
        self.extend(tokens, len(tokens) - 1)  # another generation may have computed them
        return min(len(self.nodes), len(tokens) - 1)

    def keys(self, tokens: Ids, start: int, stop: int) -> Iterator[Hashable]:
        keys = token_keys(tokens, self.generation.case, len(self.generation.prompt), start, stop)
        return (self._private_key if at == self._private else key for at, key in enumerate(keys, start))

    def extend(self, tokens: Ids, stop: int) -> None:
        for node in self._following(tokens, stop):
            self._cache.pin(node)
            self._promise(-1)
            self.cells[len(self.nodes)] = node.cells[0]
            self.nodes.append(node)

    def passed(self) -> dict[int, int]:
        """Where each private token goes that neither this step nor a rerun of the last can see through the window."""
        if not self._sliding:
            return {}
        window, per_cell = self._sliding
        places = {}
        for at in range(self._unpacked, len(self.nodes) - window):
            part = (at - self._private) % per_cell if per_cell else 0
            # Where nothing is kept, attention may still read a cell and mask it, so that has to be a filled one.
            places[at] = int(self.cells[at - part if per_cell else 0]) + part * self._cache.capacity
        return places

    def packed(self, places: dict[int, int]) -> None:
        """Takes what `passed` gave, once the keys and values are there."""
        for at, place in places.items():
            if place != self.cells[at]:
                self._cache.clear(self.nodes[at])
                self._promise(1)
            self.cells[at], self._unpacked = place, at + 1

    def release(self) -> None:
        self._promise(-self._promised)
        for node in self.nodes[self._private :]:
            self._cache.clear(node)
        self._cache.unpin(reversed(self.nodes))
        self.nodes = []
        self._reserved = 0

    def _settle_private(self, known: int) -> None:
        """Tokens are private from the answer's second window on, if packing them saves anything. Known ones are not."""
        longest = self.generation.longest
        self._private = longest
        if self._sliding:
            self._private = max(len(self.generation.prompt) + self._sliding.window, known)
            if self._most_cells(longest) == longest:
                self._private = longest
        self._unpacked = self._private

    def _most_cells(self, length: int) -> int:
        """The most cells that are held at once, until so many tokens have their keys and values."""
        if not self._sliding:
            return length
        window, per_cell = self._sliding
        passed = max(length - self._private - window - 2, 0)  # a step takes its cell before it packs one
        packed = math.ceil(passed / per_cell) if per_cell else 0
        return length - passed + packed

    def _promise(self, cells: int) -> None:
        self._promised += cells
        self._cache.promised += cells

    def _following(self, tokens: Ids, stop: int) -> list[Node]:
        if len(self.nodes) >= stop:
            return []
        last = self.nodes[-1] if self.nodes else self._cache.root
        return last.path(self.keys(tokens, len(self.nodes), stop), self._last_layer)
