"""Finding an item's leading tokens in the KV pool, before its batch is planned.

The pool can save an item work in two ways. Tokens that it holds under the item's very case need no row at all. Tokens
that it holds unsteered need no unsteered row: the item's steered rows fork from the states that the pool has kept.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steerline_server.engines.cache.holdings import Holdings
from steerline_server.engines.cache.kv_cache import KVCache
from steerline_server.engines.cache.pool_stream import PoolStream
from steerline_server.engines.cache.transfers import Transfers
from steerline_server.engines.cache.trie import STATES, Node, token_keys
from steerline_server.engines.edits.coverage import cover, cover_positions
from steerline_server.engines.items import Item
from steerline_server.engines.planner.indices import EMBEDDING, NO_LAYER, Layers, Slots, int_array
from steerline_server.engines.planner.plan import CachedPrefix


class Found(NamedTuple):
    """The pinned paths of the trie behind an item's cached prefix."""

    prefix: CachedPrefix
    steered_end: Node  # the last node of `prefix.steered`, or the root
    # The last node of `prefix.base`, or the root. None if `prefix.base` is the steered path again. Rows that follow
    # steered tokens are not what the unsteered model computes, and must not be stored as if they were.
    unsteered_end: Node | None


class Lookup:
    def __init__(self, cache: KVCache, holdings: Holdings, transfers: Transfers, layers: int) -> None:
        self._cache = cache
        self._holdings = holdings
        self._transfers = transfers
        self._layers = layers

    def find(self, item: Item) -> Found:
        """Pins what it finds, as far as the batch's allowance goes. A pin lasts until the batch closes, used or not."""
        if isinstance(item.stream, PoolStream):
            return self._find_for_generation(item, item.stream)
        steered = self._steered_path(item)
        unsteered = self._unsteered_path(item, first_planned=len(steered))
        if self._cache.keeps_prefixes:
            self._cache.queried_tokens += len(item.tokens)
            self._cache.hit_tokens += max(len(steered), len(unsteered))
        return self._found(_slots(steered), self._end_of(steered), unsteered)

    def _find_for_generation(self, item: Item, stream: PoolStream) -> Found:
        """A generation has pinned its own path, and counted its own hits. The item's last token is always planned."""
        length = min(len(stream.nodes), len(item.tokens) - 1)
        addresses = stream.addresses[:length]
        steered_end = stream.nodes[length - 1] if length else self._cache.root
        if item.is_decode_step:  # to save a few layers of one token is not worth a walk along all of them
            return Found(CachedPrefix(steered=addresses, base=addresses), steered_end, unsteered_end=None)
        return self._found(addresses, steered_end, self._unsteered_path(item, first_planned=length))

    def _found(self, steered_slots: Slots, steered_end: Node, unsteered: Sequence[Node]) -> Found:
        # The unsteered path is of use only if it reaches the first planned token. If not, the gap would need rows.
        if len(unsteered) < len(steered_slots):
            return Found(CachedPrefix(steered=steered_slots, base=steered_slots), steered_end, unsteered_end=None)
        prefix = CachedPrefix(steered=steered_slots, base=_slots(unsteered))
        return Found(prefix, steered_end, self._end_of(unsteered))

    def _end_of(self, path: Sequence[Node]) -> Node:
        return path[-1] if path else self._cache.root

    def _steered_path(self, item: Item) -> list[Node]:
        """Returns the leading tokens that the pool holds under the item's only case, if that case has any edit.

        It stops before the first token that is read, since the pool keeps no steered token's hidden states.
        """
        case = item.cases[0]
        if not self._cache.keeps_prefixes or len(item.cases) > 1 or not case:
            return []
        keys = token_keys(item.tokens, case, item.prompt_length, range(item.read_span.start))
        pinned = []
        for node in self._cache.root.path(keys, item.last_layer(self._layers)):
            if not self._holdings.try_pin(node):
                break
            pinned.append(node)
        return pinned

    def _unsteered_path(self, item: Item, first_planned: int) -> list[Node]:
        """Returns the leading tokens that the pool holds unsteered, up to the layers at which the item needs them."""
        if not self._cache.keeps_prefixes:
            return []
        needs = _unsteered_needs(item, first_planned, self._layers)
        tokens = item.tokens[: _most_cached_tokens(item, self._layers)]
        path = []
        parent = self._cache.root
        for token, kv_layer, state_layer in zip(tokens, needs.kv.tolist(), needs.state.tolist(), strict=False):
            node = parent.children.get(token)  # the key of a token on which no edit acts is just its id
            if node is None or node.last_layer < kv_layer:
                break
            if state_layer == NO_LAYER:
                is_held = self._holdings.try_pin(node)
            else:
                is_held = self._try_pin_with_states(node, state_layer)
            if not is_held:
                break
            path.append(node)
            parent = node
        return path

    def _try_pin_with_states(self, node: Node, last_layer: int) -> bool:
        """Pins a token and its hidden states, if those reach the layer, and notes where the batch can load them."""
        states = node.children.get(STATES)
        if states is None or states.last_layer < last_layer:
            return False
        if not (self._holdings.try_pin(node) and self._holdings.try_pin(states)):
            return False
        self._transfers.slots_to_load[node.slot] = states.slots
        return True


def _slots(path: Sequence[Node]) -> Slots:
    return int_array([node.slot for node in path])


def _most_cached_tokens(item: Item, layers: int) -> int:
    """The pool keeps only blocks' outputs. So a token that is read at another site must run, and those after it."""
    for readout in item.readouts:
        for site in readout.sites_read(layers):
            if site.component != "resid_post":
                return item.read_span.start
    return item.read_span.stop


class _Needs(NamedTuple):
    """The last layer that an item needs of each of its tokens, unsteered. Each array is [its tokens]."""

    kv: Layers  # of the token's keys and values
    state: Layers  # of its hidden state; NO_LAYER if it is neither forked from nor read


def _unsteered_needs(item: Item, first_planned: int, layers: int) -> _Needs:
    last_layer = item.last_layer(layers)
    if len(item.cases) == 1:
        needs = _needs_of_one_case(item, first_planned, last_layer)
    else:
        needs = _needs_of_many_cases(item, last_layer)
    # A token that is read needs its state too, as far as it stays unsteered, and at least that of layer 0. (If it forks
    # at the embedding, that costs at worst a miss.) Continuations read the last token.
    read = [position for readout in item.readouts for position in readout.positions_read]
    if item.continuations:
        read.append(len(item.tokens) - 1)
    needs.state[read] = needs.kv[read]
    return needs


def _needs_of_many_cases(item: Item, last_layer: int) -> _Needs:
    """Takes it that some case forks after every layer, as in a sweep, from the first token that any case steers.

    A fork after the last layer matters only for a token that is read.
    """
    length = len(item.tokens)
    first_steered = min(cover_positions(item.cases.positions, item.prompt_length).firsts, default=length)
    state = np.full(length, NO_LAYER)
    if last_layer > 0:
        state[first_steered:] = last_layer - 1
    return _Needs(kv=np.full(length, last_layer), state=state)


def _needs_of_one_case(item: Item, first_planned: int, last_layer: int) -> _Needs:
    """A token is needed unsteered up to the layer after which it forks. It forks no later than any earlier token."""
    [case] = item.cases
    fork_layer = np.full(len(item.tokens), last_layer)  # which stands for a token that never forks, too
    for edit, first_position in zip(case, cover(case, item.prompt_length).firsts, strict=True):
        fork_layer[first_position:] = np.minimum(fork_layer[first_position:], edit.site.fork_layer)

    # A row that forks right after the embedding starts from its token's id, and needs no state.
    needs_state = (fork_layer != EMBEDDING) & (fork_layer < last_layer)
    state = np.where(needs_state, fork_layer, NO_LAYER)
    kv = np.maximum(fork_layer, 0)  # asking for no layer at all would accept a node that has not been filled

    # The tokens before the first planned one have no rows, so nothing forks from them. The later tokens' unsteered rows
    # attend to them, and of those the first planned one runs furthest.
    state[:first_planned] = NO_LAYER
    kv[:first_planned] = kv[first_planned]
    return _Needs(kv, state)
