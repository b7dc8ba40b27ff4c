"""Which token rows a batch needs, what each attends to and where it forks. Pure: no tensors and no model.

A row is one token with one history and one steering. Rows form a forest. A row's history is the path from its root,
and before that perhaps a run of tokens that the KV pool holds. Unsteered rows exist from the embedding on. A steered
row starts at its first steered site, or before the block that this is in, as a copy of its source: the row, or the
pool's state, that it has equalled until then.
Every row is dropped after the last layer at which something needs it.

Where a row is named, as a parent or a source, a token of the pool may stand: `pooled(cell)` is a negative number.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from steerline_server.engines.edits.edit import Edit
from steerline_server.engines.items import Item
from steerline_server.engines.planner.forks import Forks, Slots, Steerings
from steerline_server.engines.planner.trees import NONE, Index, Trees
from steerline_server.engines.token_tree import token_tree

_UNSTEERED = Forks([], [0], token_tree(()))


def pooled(cell: Any) -> Any:
    """From a cell of the pool to the number that stands for it in a plan, and back."""
    return -2 - cell


@dataclass(frozen=True)
class Past:
    """The pool's cells for an item's leading tokens."""

    # What the item's rows start from. The pool has the states of those of its tokens that are forked from or read.
    base: Index = field(default_factory=lambda: np.zeros(0, np.int64))
    # Under the item's only case. Its tokens need no steered row. `base` is at least as long, and may be this too.
    steered: Index = field(default_factory=lambda: np.zeros(0, np.int64))


class Version(NamedTuple):
    """An item's rows for the layers after `fork_layer`, until its next version forks."""

    fork_layer: int
    rows: Index  # for its last tokens: those from `len(past.steered)` on


@dataclass(frozen=True)
class Plan:
    """Rows are numbered depth first, so row `k` is in the history of row `q` exactly when `k <= q < end[k]`."""

    token: Index
    position: Index
    end: Index
    parent: Index  # NONE for a root
    past: Index  # the row's entry in `pasts`, or NONE. Rows with the same one are consecutive.
    fork_layer: Index  # the layer after which the row first exists; -1 for the embedding
    last_output: Index  # the last layer whose output for this row is used
    last_kv: Index  # the last layer whose keys and values for this row are used: `last_output`, or one more
    source: Index
    steering: Index  # the row's entry in `steerings`
    pasts: list[Index]  # the pool's cells, by position
    steerings: list[tuple[Edit, ...]]
    reads: list[list[Index]]
    versions: list[list[Version]]  # for each item. With several cases, only the unsteered one.


def make_plan(items: Sequence[Item], layers: int, pasts: Sequence[Past] | None = None) -> Plan:
    pasts = pasts or [Past()] * len(items)
    rows, steerings = _Rows(), Steerings(items)
    reads = list[list[Index]]()  # slots, until their rows are known
    outputs, lent, versions = list[tuple[Index, Any]](), list[tuple[int, int]](), list[list[Version]]()
    decoded = Counter(_decoded(item, past) for item, past in zip(items, pasts, strict=True))
    for item, past in zip(items, pasts, strict=True):
        start, top = len(past.steered), item.last_layer(layers) if item.tokens else NONE
        # A generated token that no other item has needs no unsteered row to fork from.
        alone = (key := _decoded(item, past)) is not None and decoded[key] == 1
        forks = _UNSTEERED if alone else steerings.forks(item, start)
        origin = rows.add(item, past, steerings.at(item, start) if alone else 0, forks)
        end = len(item.tokens) + len(item.tree.added_tokens)
        reads.append([])
        for readout in item.readouts:
            sites = readout.sites_read(layers)
            nodes = [len(item.tokens) - 1 + n for one in readout.continuations for n in item.tree.nodes_along(one)]
            read = np.array([*readout.positions_read, *nodes], np.int64) - end
            stages = forks.stages_at(tuple(site.fork_layer for site in sites))
            reads[-1].append(origin + forks.slots(stages[:, :, None], read))
            outputs.append((reads[-1][-1], np.array([site.layer for site in sites], np.int64)[:, None]))
        tokens = np.arange(start - end, item.read_span.stop - end)
        chain = forks.chain[: None if len(item.cases) == 1 else 1]
        versions.append([Version(layer, origin + forks.slots(stage, tokens)) for layer, stage in chain])
        if len(item.cases) == 1 and item.tokens:
            lent.append((next(one.rows[-1] for one in reversed(versions[-1]) if one.fork_layer < top), top))
    rows.fork()
    wanted = rows.need(outputs, lent)
    plan, numbers = rows.finish(steerings.edits)
    for slots, own in wanted:
        slots[...] = numbers[own]
    by_slot = np.where(rows.by_slot < 0, rows.by_slot, np.append(numbers, NONE)[np.maximum(rows.by_slot, NONE)])
    plan.reads.extend(reads)
    plan.versions.extend([Version(layer, by_slot[slots]) for layer, slots in own] for own in versions)
    return plan


def _decoded(item: Item, past: Past) -> tuple[int, int] | None:
    """The last cell and the new token, for a step of a generation."""
    if not item.is_decode_step or len(past.steered) != len(item.tokens) - 1:
        return None
    return int(past.steered[-1]) if len(past.steered) else NONE, item.tokens[-1]


class _Placed(NamedTuple):
    """An item among the batch's slots. Its unsteered ones end at `origin`, where its steered ones start."""

    origin: int
    unsteered: int
    length: int  # of its own tokens
    follows: int  # the pool's token before its first slot under its case, or NONE


class _Rows:
    """Call `add` for each item, then `fork`, `need` and `finish`. Until then, rows are in the order made."""

    def __init__(self) -> None:
        self._unsteered: dict[tuple[int, int, int], int] = {}  # by parent, token and steering
        self._positions: list[int] = []
        self._pasts: dict[int, Index] = {}  # by their last token
        self._items: list[tuple[_Placed, Past, Forks]] = []
        self._slots: list[int] = []
        self._tokens: list[int] = []  # of the slots; only of the unsteered ones is it set

    def add(self, item: Item, past: Past, steering: int, forks: Forks) -> int:
        """Makes the unsteered rows of its tokens after `past.steered` and of its choice tree. Gives its origin."""
        start, length, choices = len(past.steered), len(item.tokens), item.tree
        tokens = [*item.tokens[start:], *(path[-1] for path in choices.paths[1:])]
        parents = [*range(start - 1, length - 1), *(length - 1 + node for node in choices.parents[1:])]
        rows, known, positions = pooled(past.base[start:]).tolist(), self._unsteered, self._positions
        for token, parent in zip(tokens[len(rows) :], parents[len(rows) :], strict=True):
            if parent < len(past.base):
                above, position = self._after(past.base[: parent + 1]), parent + 1
            else:
                position = positions[above := rows[parent - start]] + 1
            rows.append(known.setdefault((above, token, steering), len(known)))
            if len(known) > len(positions):
                positions.append(position)
        origin, follows = len(self._slots) + len(rows), pooled(int(past.steered[-1])) if start else NONE
        self._items.append((_Placed(origin, len(rows), length, follows), past, forks))
        self._slots += rows + [NONE] * forks.count
        self._tokens += tokens + [NONE] * forks.count
        return origin

    def fork(self) -> None:
        """Makes the steered rows of all items at once, a wave of stages at a time."""
        self.by_slot = np.array(self._slots, np.int64)
        parent, token, steering = np.array(list(self._unsteered), np.int64).reshape(-1, 3).T
        never = np.full(len(parent), NONE)
        self._table = np.stack([parent, token, np.array(self._positions, np.int64), never, never, steering])
        if not (forking := [one for one in self._items if one[2].count]):
            return
        counts = np.array([forks.count for *_, forks in forking])
        slots = Slots(*np.concatenate([forks.table for *_, forks in forking], axis=1))
        origin, unsteered, length, follows = np.array([placed for placed, *_ in forking]).T.repeat(counts, axis=1)
        place = origin + np.arange(len(origin)) - (counts.cumsum() - counts).repeat(counts)
        # A stage that starts at the item's first slot follows the pool's steered token, and not its source's parent.
        marks = slots.history, slots.offset, -np.where(slots.first == -unsteered, follows, NONE)
        _, history = np.unique(np.ravel_multi_index(marks, [one.max() + 1 for one in marks]), return_inverse=True)
        keys = rows = made = np.zeros(0, np.int64)
        for wave in range(slots.wave.max() + 1):
            own, earlier = np.flatnonzero(slots.wave == wave), len(keys)
            sources = self.by_slot[origin[own] + slots.source[own]]
            keys, firsts, which = np.unique(
                np.concatenate([keys, sources * len(history) + history[own]]), return_index=True, return_inverse=True
            )
            new = firsts >= earlier
            rows, old = len(parent) + len(made) + new.cumsum() - 1, rows
            rows[~new] = old[firsts[~new]]
            self.by_slot[place[own]] = rows[which[earlier:]]
            made = np.concatenate([made, own[firsts[new] - earlier]])

        origin, is_first = origin[made], slots.token[made] == -unsteered[made]
        parent = np.where(is_first, follows[made], self.by_slot[origin + slots.above[made]])
        position = length[made] + slots.position[made]
        after_the_pool = np.flatnonzero(parent < NONE)
        for at in after_the_pool[np.unique(parent[after_the_pool], return_index=True)[1]].tolist():
            _, past, _ = forking[counts.cumsum().searchsorted(made[at], "right")]
            self._after(past.steered if is_first[at] else past.base[: position[at]])
        token, source = np.array(self._tokens)[origin + slots.token[made]], self.by_slot[origin + slots.source[made]]
        self._append(parent, token, position, slots.layer[made], source, slots.steering[made])

    def need(self, outputs: list[tuple[Index, Any]], lent: list[tuple[int, int]]) -> list[tuple[Index, Index]]:
        """Slots, with the layers at which their outputs or their keys are used. Gives the rows of `outputs`."""
        none = np.zeros(0, np.int64)
        rows = self.by_slot[np.concatenate([none, *(slots.ravel() for slots, _ in outputs)])]
        layers = np.concatenate([none, *((0 * slots + its).ravel() for slots, its in outputs)])
        if (loaded := rows < 0).any():  # these get rows that only hold the pool's state
            (source, layer), which = np.unique(np.stack([rows[loaded], layers[loaded]]), axis=1, return_inverse=True)
            rows[loaded] = self._table.shape[1] + which.ravel()
            self._append(NONE, NONE, 0, layer, source, 0)
        self._last_output, self._last_kv = np.full((2, self._table.shape[1]), NONE)
        np.maximum.at(self._last_output, rows, layers)
        slots, layers = np.array(lent, np.int64).reshape(-1, 2).T
        own = self.by_slot[slots] >= 0
        np.maximum.at(self._last_kv, self.by_slot[slots[own]], layers[own])
        end = 0
        return [(slots, rows[end : (end := end + slots.size)].reshape(slots.shape)) for slots, _ in outputs]

    def finish(self, steerings: list[tuple[Edit, ...]]) -> tuple[Plan, Index]:
        """The plan but for its items' rows, and each row's number in it."""
        parent, token, position, fork_layer, source, steering = self._table
        trees, last_output, last_kv = Trees(parent), self._last_output, self._last_kv
        while True:  # once for each wave of forks
            trees.raise_ancestors(last_kv := np.maximum(last_kv, last_output))
            last_output = np.maximum(last_output, last_kv - 1)
            forked = np.flatnonzero((source >= 0) & (last_output >= fork_layer))
            if not len(forked := forked[last_output[source[forked]] < fork_layer[forked]]):
                break
            np.maximum.at(last_output, source[forked], fork_layer[forked])

        numbers, size = trees.depth_first()
        order = np.empty_like(numbers)
        order[numbers] = np.arange(len(numbers))
        last_tokens = sorted(self._pasts)
        past = np.where(parent < NONE, np.searchsorted(last_tokens, parent), NONE)

        def renumbered(rows: Index) -> Index:
            return np.where(rows < 0, rows, numbers[np.maximum(rows, 0)])[order]

        return Plan(
            token=token[order],
            position=position[order],
            end=(numbers + size)[order],
            parent=np.maximum(renumbered(parent), NONE),
            past=trees.of_root(past)[order],
            fork_layer=fork_layer[order],
            last_output=last_output[order],
            last_kv=last_kv[order],
            source=renumbered(source),
            steering=steering[order],
            pasts=[self._pasts[last] for last in last_tokens],
            steerings=steerings,
            reads=[],
            versions=[],
        ), numbers

    def _after(self, cells: Index) -> int:
        """The parent of a row that follows these cells of the pool."""
        if not len(cells):
            return NONE
        self._pasts[above := pooled(int(cells[-1]))] = cells
        return int(above)

    def _append(self, *columns: Any) -> None:
        """Parent, token, position, fork layer, source and steering."""
        self._table = np.concatenate([self._table, np.stack(np.broadcast_arrays(*columns))], axis=1)
