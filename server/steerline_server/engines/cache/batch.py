"""One batch's dealings with the KV pool: what it finds there, and what it leaves for later ones. No tensors."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from steerline_server.engines.cache.pool_stream import PoolStream, token_keys
from steerline_server.engines.cache.trie import STATES, KVCache, Node
from steerline_server.engines.edits.coverage import cover, cover_positions
from steerline_server.engines.items import Item
from steerline_server.engines.planner.plan import Past, Plan, Version, pooled
from steerline_server.engines.planner.trees import NONE, Index


@dataclass
class Transfers:
    """What a batch moves between its rows and the pool. Ranges of layers include both ends."""

    kv: list[tuple[int, int, int, int]] = field(default_factory=list)  # row, cell, first layer, last layer
    copies: list[tuple[int, int, int]] = field(default_factory=list)  # from a cell, to a cell, the layers up to this
    packs: list[tuple[int, int]] = field(default_factory=list)  # from a cell, to a part of one
    states: list[tuple[int, ...]] = field(default_factory=list)  # row, last layer, its cells
    loads: dict[int, Sequence[int]] = field(default_factory=dict)  # a token's cell -> the cells of its states


class CachedBatch:
    """Use `pasts` to plan, then `reserve`, run, `fill`, `commit` if the results are sound, and in any event `close`.

    Other batches may run in between. They cannot evict what this one uses, or find what it has not yet filled.
    None may run between `fill` and `commit`, and one that was planned there must be closed first if it does not commit.
    """

    def __init__(self, cache: KVCache, items: Sequence[Item], layers: int, state_cells: int) -> None:
        self._cache, self._items, self._layers, self._state_cells = cache, items, layers, state_cells
        self.transfers = Transfers()
        self._pinned: list[Node] = []
        self._pending: dict[Node, tuple[list[int], int]] = {}  # their new cells, and the last layer in those
        self._paths: list[tuple[Sequence[Node] | None, Sequence[Node]]] = []  # unsteered, and under the case
        self._filled: list[Node] = []
        self._passed: dict[PoolStream, dict[int, int]] = {}
        self._allowance = cache.batch_allowance
        self._borrowed = 0  # cells
        self._counted: set[Node] = set()  # the nodes whose cells are among those
        self._ticket = cache.begin_batch()

    def pasts(self) -> list[Past]:
        return [self._look_up(item) for item in self._items]

    def reserve(self, plan: Plan, pasts: Sequence[Past]) -> None:
        """Takes cells for what is worth keeping, within the batch's allowance. A generation always has room."""
        last_kv, last_output = plan.last_kv.tolist(), plan.last_output.tolist()
        each = list(zip(self._items, pasts, plan.versions, self._paths, strict=True))
        for item, past, versions, (_, steered) in each:
            if isinstance(stream := item.stream, PoolStream):
                self._keep_steered(item, len(past.steered), versions, steered)
                self._passed[stream] = places = stream.passed()
                self.transfers.packs += [
                    (stream.cells[at], to) for at, to in places.items() if to >= self._cache.capacity
                ]
        for item, past, versions, (unsteered, steered) in each if self._cache.retained else ():
            if unsteered is not None:
                rows = versions[0].rows[len(past.base) - len(past.steered) :].tolist()
                layers = [(row, last_kv[row], last_output[row]) for row in rows]
                self._keep_unsteered(item, unsteered, layers)
            if not item.stream and len(versions) > 1:
                self._keep_steered(item, len(past.steered), versions, steered)

    def fill(self) -> None:
        self._filled = [node for node, (cells, last) in self._pending.items() if self._cache.fill(node, cells, last)]
        self._pending = {}

    def commit(self) -> None:
        self._filled = []
        for item in self._items:
            if isinstance(item.stream, PoolStream):
                item.stream.packed(self._passed[item.stream])
                item.stream.extend(item.tokens, len(item.tokens))

    def close(self) -> None:
        for cells, _ in self._pending.values():
            self._cache.free(cells)
        # No other batch has run on what this one filled and did not commit, so a rerun can have those cells at once.
        for node in self._filled:
            self._cache.clear(node)
        self._cache.borrowed -= self._borrowed
        self._cache.unpin(reversed(self._pinned))
        self._cache.end_batch(self._ticket)

    def _look_up(self, item: Item) -> Past:
        top, case, stream = item.last_layer(self._layers), item.cases[0], item.stream
        first_output = item.read_span.start
        steered: Sequence[Node] = ()
        if isinstance(stream, PoolStream):
            steered = stream.nodes if len(stream.nodes) <= first_output else stream.nodes[:first_output]
            cells = stream.cells[: len(steered)]
        else:
            if self._cache.retained and case and len(item.cases) == 1:
                keys = token_keys(item.tokens, case, item.prompt_length, 0, first_output)
                steered = self._pin_some(self._cache.root.path(keys, top))
            cells = _cells(steered)
        unsteered = [] if item.is_decode_step or not self._cache.retained else self._unsteered(item, len(steered), top)
        # The unsteered rows are worth having only if they cost nothing up to where the steered ones start.
        forks = len(unsteered) >= len(steered) and not item.is_decode_step
        self._paths.append((unsteered if forks else None, steered))
        if self._cache.retained and not stream:
            self._cache.queried_tokens += len(item.tokens)
            self._cache.hit_tokens += max(len(unsteered), len(steered))
        return Past(_cells(unsteered) if forks else cells, cells)

    def _unsteered(self, item: Item, start: int, top: int) -> list[Node]:
        """The item's leading tokens whose unsteered keys, values and states reach the layers that it needs."""
        path, node = [], self._cache.root
        for token, kv_layer, state_layer in zip(item.tokens, *_needs(item, start, top), strict=False):
            child = node.children.get(token)
            if child is None or child.last_layer < kv_layer:
                break
            wanted = [child]
            if state_layer != NONE:
                states = child.children.get(STATES)
                if states is None or states.last_layer < state_layer:
                    break
                wanted.append(states)
                self.transfers.loads[child.cells[0]] = states.cells
            if len(self._pin_some(wanted)) < len(wanted):
                break
            path.append(node := child)
        return path

    def _pin_some(self, path: list[Node]) -> list[Node]:
        """As much of a path as there is room to hold."""
        for count, node in enumerate(path):
            if node not in self._counted:
                cells = len(node.cells)
                if self._borrowed + cells > self._allowance or (not node.pins and self._cache.spare < cells):
                    return path[:count]
                self._borrow(node, cells)
            self._cache.pin(node)
            self._pinned.append(node)
        return path

    def _has_room(self, cells: int) -> bool:
        return self._borrowed + cells <= self._allowance and cells <= self._cache.spare

    def _borrow(self, node: Node, cells: int) -> None:
        self._counted.add(node)
        self._borrowed += cells
        self._cache.borrowed += cells

    def _keep_unsteered(self, item: Item, path: Sequence[Node], rows: list[tuple[int, int, int]]) -> None:
        """`rows` follow the path, each with its last layer of keys and values and its last layer of output."""
        node = path[-1] if path else self._cache.root
        for token, (row, last_kv, last_output) in zip(item.tokens[len(path) :], rows, strict=False):
            if last_kv == NONE or not self._has_room(2 * (1 + self._state_cells)):
                return
            node, cells = self._claim(node, token, last_kv, 1)
            self.transfers.kv += [(row, cell, 0, last_kv) for cell in cells]
            # A capture's states are the bulk of its work, and its caller has them already.
            if last_output != NONE and not any(readout.gives_states for readout in item.readouts):
                _, cells = self._claim(node, STATES, last_output, self._state_cells)
                self.transfers.states += [(row, last_output, *cells)] * bool(cells)

    def _keep_steered(
        self,
        item: Item,
        start: int,
        versions: list[Version],
        path: Sequence[Node],
    ) -> None:
        """Each layer of a node comes from the row that stands for the token at that layer."""
        top = item.last_layer(self._layers)
        bounds = [*(min(version.fork_layer, top) for version in versions), top]
        spans = [(v.rows.tolist(), low + 1, high) for v, (low, high) in zip(versions, pairwise(bounds), strict=True)]
        stop = start + len(versions[0].rows)
        if isinstance(item.stream, PoolStream):
            keys = item.stream.keys(item.tokens, start, stop)
        else:
            keys = token_keys(item.tokens, item.cases[0], item.prompt_length, start, stop)
        node = path[-1] if path else self._cache.root
        for index, key in enumerate(keys):
            if not item.stream and not self._has_room(2):
                return
            node, cells = self._claim(node, key, top, 1)
            for cell in cells:
                for rows, first, last in spans:
                    if rows[index] < 0:
                        self.transfers.copies.append((pooled(rows[index]), cell, last))
                    elif first <= last:
                        self.transfers.kv.append((rows[index], cell, first, last))

    def _claim(self, parent: Node, key: Hashable, last_layer: int, count: int) -> tuple[Node, list[int]]:
        """The child, and the cells to write for it: none if it has those layers, or is about to get them."""
        node = self._cache.pin_child(parent, key, last_layer)
        self._pinned.append(node)
        if node not in self._counted:
            self._borrow(node, len(node.cells))
        if node.last_layer >= last_layer or node in self._pending:
            return node, []
        cells = self._cache.take(count)
        self._borrow(node, count)
        self._pending[node] = (cells, last_layer)
        return node, cells


def _cells(path: Sequence[Node]) -> Index:
    return np.array([node.cells[0] for node in path], np.int64)


def _needs(item: Item, start: int, top: int) -> tuple[list[int], list[int]]:
    """For each unsteered token, the last layer at which its keys and values are used, and its state (or NONE).

    The tokens before `start` have their steered keys and values in the pool.
    """
    length = len(item.tokens)
    if len(item.cases) > 1:  # taken to fork at every layer, as a sweep does
        first = min(cover_positions(item.cases.positions, length).firsts, default=length)
        kv, state = np.full(length, top), np.where(np.arange(length) >= first, top - 1, NONE)
    else:
        forks = np.full(length + 1, top + 1)  # the layer at which the token's row forks
        [case] = item.cases
        for edit, first in zip(case, cover(case, item.prompt_length).firsts, strict=True):
            place = min(max(first, start), length)
            forks[place] = min(forks[place], edit.site.fork_layer)
        forks = np.minimum.accumulate(forks[:length])
        forks[:start] = forks[start]
        kv, state = np.clip(forks, 0, top), np.where(forks < top, forks, NONE)
        state[:start] = NONE
    outputs = [] if item.stream else [position for readout in item.readouts for position in readout.positions_read]
    if item.continuations:
        outputs.append(length - 1)
    state[outputs] = kv[outputs]
    inside = any(site.component != "resid_post" for readout in item.readouts for site in readout.sites_read(top + 1))
    stop = outputs[0] if inside else max(outputs, default=length) + 1  # the pool holds only blocks' outputs
    return kv[:stop].tolist(), state.tolist()
