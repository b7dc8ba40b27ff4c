"""Which token rows a batch needs, what each attends to and where it forks. Pure: no tensors and no model.

A row is one token with one history and one steering. Rows form a tree, whose root-to-row path is the row's history.
Unsteered rows exist from the embedding on. A steered row is born at its first steered layer as a copy of its source,
the row that it has equalled until then, and every row is dropped after the last layer at which something needs it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from steerline_data.positions import Positions
from steerline_server.engines.base import Edit, Effect, Item, Variant
from steerline_server.engines.choices import choice_tree

Index = NDArray[np.int64]
NONE = -1


@dataclass(frozen=True)
class Plan:
    """Rows are numbered depth first, so row `k` is in the history of row `q` exactly when `k <= q < end[k]`."""

    token: Index
    position: Index
    end: Index
    born: Index  # the layer after which the row first exists; -1 for the embedding
    needed: Index  # the last layer whose output for this row is used
    attended: Index  # the last layer whose keys and values for this row are used: `needed`, or one more
    source: Index
    steering: Index  # the row's entry in `steerings`
    steerings: list[tuple[Effect, ...]]
    scored: list[Index | None]  # for each item, [variants, nodes of its choice tree]
    read: dict[int, Index]  # by item, [layers, positions]


def make_plan(items: Sequence[Item], layers: int) -> Plan:
    tree = _Tree()
    stages = _Stages(items)
    scored: list[list[list[int]] | None] = []
    read: list[list[list[int]] | None] = []
    for item in items:
        length = len(item.context)
        choices = choice_tree(item.choices)
        # The item's own tokens: its context, then its choice tree.
        tokens = [*item.context, *(path[-1] for path in choices.paths[1:])]
        parents = [*range(-1, length - 1), *(length - 1 + parent for parent in choices.parents[1:])]
        unsteered = tree.add(tokens, parents)
        ends = []
        for variant in item.variants:
            versions = [(NONE, unsteered)]
            for stage in stages.of(variant, length):
                versions.append((stage.layer, tree.fork(versions[-1][1], parents, stage)))
            ends.append(versions[-1][1][length - 1 :])
        scored.append([tree.need(rows, layers - 1) for rows in ends] if item.choices else None)
        if item.read is None:
            read.append(None)
        else:
            current = [(at, next(rows for born, rows in reversed(versions) if born <= at)) for at in item.read.layers]
            read.append([tree.need([rows[p] for p in item.read.positions], at) for at, rows in current])
    return tree.finish(list(stages.steerings), scored, read)


@dataclass(frozen=True, slots=True)
class _Stage:
    """Consecutive edits of a variant that need only one fork, at `layer`, from position `first` on."""

    layer: int
    first: int
    steering: list[int]  # for each position from `first` to the context's end
    after_context: int


class _Stages:
    """Cuts variants into stages. Most have one, however many layers they steer."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.steerings: dict[tuple[Effect, ...], int] = {(): 0}
        self._made: dict[tuple[int, int], list[_Stage]] = {}
        # A trie of the batch's variants, a layer's edits to a step, shows where two that began alike part ways.
        trie: dict[tuple[int, Variant], int] = {}
        self._ways_on: dict[int, set[int]] = defaultdict(set)
        self._steps: dict[int, list[tuple[int, Variant]]] = {}
        for key, variant in {id(variant): variant for item in items for variant in item.variants}.items():
            node, self._steps[key] = 0, []
            for _, group in groupby(variant, lambda edit: edit.effect.layer):
                step = (node, tuple(group))
                self._steps[key].append(step)
                node = trie.setdefault(step, len(trie) + 1)
                self._ways_on[step[0]].add(node)
            self._ways_on[node].add(NONE)

    def of(self, variant: Variant, length: int) -> list[_Stage]:
        key = (id(variant), length)
        if key not in self._made:
            chosen = {positions: positions.resolve(length) for positions in {edit.positions for edit in variant}}
            cuts: list[tuple[int, list[Edit]]] = []
            for node, edits in self._steps[id(variant)]:
                first = min(chosen[edit.positions][0] for edit in edits)
                # An edit that reaches further back forks anew, so that no row is born before its history.
                if not cuts or first < cuts[-1][0] or len(self._ways_on[node]) > 1:
                    cuts.append((first, []))
                cuts[-1][1].extend(edits)
            self._made[key] = [self._stage(edits, first, length, chosen) for first, edits in cuts]
        return self._made[key]

    def _stage(self, edits: list[Edit], first: int, length: int, chosen: dict[Positions, list[int]]) -> _Stage:
        # `length` stands for every token after the context.
        covers = {p: {*at, length} if p.after_prompt else set(at) for p, at in chosen.items()}
        known: dict[tuple[bool, ...], int] = {}
        steering = []
        for position in range(first, length + 1):
            covered = tuple(position in cover for cover in covers.values())
            if covered not in known:
                effects = tuple(edit.effect for edit in edits if position in covers[edit.positions])
                known[covered] = self.steerings.setdefault(effects, len(self.steerings))
            steering.append(known[covered])
        return _Stage(edits[0].effect.layer, first, steering[:-1], steering[-1])


class _Tree:
    """Rows in the order made, so that a row comes after its parent and its source."""

    def __init__(self) -> None:
        self._rows: list[tuple[int, int, int, int, int, int]] = []  # parent, token, position, born, source, steering
        self._known: dict[tuple[int, ...], int] = {}
        self._needed: dict[int, int] = {}

    def add(self, tokens: list[int], parents: list[int]) -> list[int]:
        rows: list[int] = []
        for token, parent in zip(tokens, parents, strict=True):
            above = rows[parent] if rows else NONE
            row = self._known.setdefault((above, token), len(self._rows))
            if row == len(self._rows):
                self._rows.append((above, token, self._rows[above][2] + 1 if rows else 0, NONE, NONE, 0))
            rows.append(row)
        return rows

    def fork(self, sources: list[int], parents: list[int], stage: _Stage) -> list[int]:
        rows = sources[: stage.first]
        steerings = stage.steering + [stage.after_context] * (len(sources) - stage.first - len(stage.steering))
        for index, steering in enumerate(steerings, stage.first):
            above, source = rows[parents[index]] if index else NONE, sources[index]
            row = self._known.setdefault((above, source, steering), len(self._rows))
            if row == len(self._rows):
                _, token, position, _, _, _ = self._rows[source]
                self._rows.append((above, token, position, stage.layer, source, steering))
            rows.append(row)
        return rows

    def need(self, rows: list[int], layer: int) -> list[int]:
        for row in rows:
            self._needed[row] = max(layer, self._needed.get(row, NONE))
        return rows

    def finish(
        self,
        steerings: list[tuple[Effect, ...]],
        scored: list[list[list[int]] | None],
        read: list[list[list[int]] | None],
    ) -> Plan:
        count = len(self._rows)
        # The lists have a spare last entry, where the roots' parent and the unsteered rows' source (-1) land.
        needed = [self._needed.get(row, NONE) for row in range(count + 1)]
        attended, size = [NONE] * (count + 1), [1] * (count + 1)
        for row in reversed(range(count)):
            parent, _, _, born, source, _ = self._rows[row]
            size[parent] += size[row]
            attended[row] = max(attended[row], needed[row])
            needed[row] = max(needed[row], attended[row] - 1)
            attended[parent] = max(attended[parent], attended[row])
            if needed[row] >= born:
                needed[source] = max(needed[source], born)
        number, next_child = [NONE] * (count + 1), [0] * (count + 1)
        for row, (parent, *_) in enumerate(self._rows):
            number[row] = next_child[parent]
            next_child[parent] += size[row]
            next_child[row] = number[row] + 1

        numbers = np.array(number)
        order = np.argsort(numbers[:-1])
        _, token, position, born_at, source_of, steering = np.array(self._rows)[order].T.copy()
        return Plan(
            token=token,
            position=position,
            end=np.arange(count) + np.array(size)[order],
            born=born_at,
            needed=np.array(needed)[order],
            attended=np.array(attended)[order],
            source=numbers[source_of],
            steering=steering,
            steerings=steerings,
            scored=[None if rows is None else numbers[np.array(rows)] for rows in scored],
            read={index: numbers[np.array(rows)] for index, rows in enumerate(read) if rows is not None},
        )
