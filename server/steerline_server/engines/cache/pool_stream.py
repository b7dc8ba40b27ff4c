"""A generation's hold on the KV pool: the path of the trie that it has pinned, and the slots that it is promised.

In a model with sliding windows, a long generation also saves room. Of a token that the window has passed, only the
layers of full attention are needed, so several such tokens are *packed* into one slot, each in a *part* of it. The
*address* of a token says both its slot and its part. Nobody else can use a packed token, so the generation's later
tokens are *private*: other calls cannot find them. The prompt and the answer's first window never are.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steerline_server.engines.cache.kv_cache import KVCache
from steerline_server.engines.cache.sliding import SlidingWindow
from steerline_server.engines.cache.trie import Node, token_keys
from steerline_server.engines.generation import Generation
from steerline_server.engines.tokens import Ids


class PassedToken(NamedTuple):
    """A private token that the sliding window has passed."""

    position: int
    slot: int  # where it is now
    address: int  # where it is found from now on
    must_move: bool  # whether its keys and values must be copied there


class PoolStream:
    """The shared path's `Stream`. Its methods take all of the generation's tokens so far, the prompt's included.

    The generation *reserves* room for some tokens. Each slot of that room is either held, by a node that it has pinned,
    or else promised to it by the cache.
    """

    def __init__(self, generation: Generation, cache: KVCache, layers: int, window: SlidingWindow | None) -> None:
        self.generation = generation
        self.nodes: list[Node] = []  # of its leading tokens, which have their keys and values
        self.addresses = np.empty(generation.longest, np.int64)  # by position; set only as far as `nodes` goes
        self._cache = cache
        self._last_layer = layers - 1
        self._window = window
        self._has_counted_hits = False
        self._reserved_tokens = 0
        self._promised_slots = 0
        self._first_private = generation.longest  # a position that no token reaches, until `admit` says otherwise
        self._first_unpacked = generation.longest  # among the private tokens
        # The first private token has this key, which nobody else can name. So nobody finds it, or any node below it.
        self._private_key = object()

    def admit(self, tokens: Ids) -> bool:
        """Reserves room for these tokens and the next few, and pins those that are cached. Says whether it could."""
        if self._window is not None:
            self._first_private = self._window.first_private(self.generation, known_tokens=len(tokens))
            self._first_unpacked = self._first_private
        reserved_tokens = self.generation.tokens_to_reserve(len(tokens))
        slots = self._most_slots(reserved_tokens)
        found = self._cached_after_own(tokens, stop=len(tokens) - 1)  # the last token must run, to give logits
        # A found node that someone else has pinned takes nothing more from the spare slots. An idle one does.
        pinned_already = sum(node.pins > 0 for node in found)
        if slots - pinned_already > self._cache.spare:
            return False

        self._change_promise(slots)
        self._reserved_tokens = reserved_tokens
        if self._cache.keeps_prefixes and not self._has_counted_hits:  # once, though it may be admitted again
            self._cache.queried_tokens += len(tokens)
            self._cache.hit_tokens += len(found)
            self._has_counted_hits = True
        self._hold(found)
        return True

    def grow(self, tokens: Ids) -> bool:
        """Says whether it has room for these tokens, after reserving more if they have outgrown it."""
        if len(tokens) <= self._reserved_tokens:
            return True
        reserved_tokens = self.generation.tokens_to_reserve(len(tokens))
        more_slots = self._most_slots(reserved_tokens) - self._most_slots(self._reserved_tokens)
        if more_slots > self._cache.spare:
            return False
        self._change_promise(more_slots)
        self._reserved_tokens = reserved_tokens
        return True

    def ready(self, tokens: Ids) -> int:
        """Counts the tokens that need no prefill. The last is never among them, even if a failed step has stored it."""
        all_but_last = len(tokens) - 1
        self.extend(tokens, all_but_last)  # another generation may have computed them
        return min(len(self.nodes), all_but_last)

    def release(self) -> None:
        """Gives up all of its room. It may be admitted again."""
        self._change_promise(-self._promised_slots)
        # Nobody could find the private tokens again. One that has moved is empty already.
        for node in self.nodes[self._first_private :]:
            self._cache.clear(node)
        self._cache.unpin(reversed(self.nodes))
        self.nodes = []
        self._reserved_tokens = 0

    def keys(self, tokens: Ids, positions: range) -> Iterator[Hashable]:
        """Yields the trie's keys for the tokens at these positions."""
        keys = token_keys(tokens, self.generation.case, len(self.generation.prompt), positions)
        for position, key in zip(positions, keys, strict=True):
            yield self._private_key if position == self._first_private else key

    def extend(self, tokens: Ids, stop: int) -> None:
        """Pins as many more of the tokens before position `stop` as the pool now holds."""
        self._hold(self._cached_after_own(tokens, stop))

    def passed_tokens(self) -> list[PassedToken]:
        """Lists the unpacked private tokens that neither the step at hand nor a rerun of the last one can see."""
        if self._window is None:
            return []
        passed = []
        # The step at hand is that of the token after its nodes. A token sees `size` tokens, itself included.
        previous_step = len(self.nodes) - 1
        first_visible = previous_step - self._window.size + 1
        for position in range(self._first_unpacked, first_visible):
            slot = int(self.addresses[position])
            if self._window.tokens_per_slot == 0:  # every layer slides, so nothing of the token is needed
                # Attention may still read the token and then mask it. So it needs some filled slot, and any will do.
                passed.append(PassedToken(position, slot, address=int(self.addresses[0]), must_move=False))
                continue
            # The token with part 0 stays where it is, and the next few join it there.
            part = (position - self._first_private) % self._window.tokens_per_slot
            shared_slot = int(self.addresses[position - part])
            address = part * self._cache.capacity + shared_slot
            passed.append(PassedToken(position, slot, address, must_move=part > 0))
        return passed

    def release_passed(self, passed: Sequence[PassedToken]) -> None:
        """Takes what `passed_tokens` gave, once they have been moved, and frees the slots that they have left."""
        for token in passed:
            if token.address != token.slot:
                self._cache.clear(self.nodes[token.position])
                self._change_promise(1)  # the slot is still part of its room
            self.addresses[token.position] = token.address
            self._first_unpacked = token.position + 1

    def _cached_after_own(self, tokens: Ids, stop: int) -> list[Node]:
        """Returns the nodes that the pool has for the tokens after its own nodes, and before position `stop`."""
        if len(self.nodes) >= stop:
            return []
        last = self.nodes[-1] if self.nodes else self._cache.root
        return last.path(self.keys(tokens, range(len(self.nodes), stop)), self._last_layer)

    def _hold(self, nodes: Sequence[Node]) -> None:
        """Pins the next nodes of its path. The slot of each takes the place of a promised one."""
        for node in nodes:
            self._cache.pin(node)
            self._change_promise(-1)
            self.addresses[len(self.nodes)] = node.slot
            self.nodes.append(node)

    def _most_slots(self, length: int) -> int:
        if self._window is None:
            return length
        return self._window.most_slots(length, self._first_private)

    def _change_promise(self, slots: int) -> None:
        self._promised_slots += slots
        self._cache.promised += slots
