"""Where a list of cases forks from an item's unsteered rows, worked out once for all items that it steers alike.

Tokens are counted from the end of the item and its choice tree, so they are negative. A slot is a token under some
steering: the token itself stands for its unsteered slot, and the steered ones are numbered from 0.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from steerline_server.engines.edits.coverage import cover, cover_positions
from steerline_server.engines.edits.edit import Case, Edit
from steerline_server.engines.items import Item
from steerline_server.engines.planner.trees import NONE, Index
from steerline_server.engines.token_tree import TokenTree


class Run(NamedTuple):
    """Consecutive tokens that a stage steers alike."""

    length: int
    steering: int
    history: int  # stands for the stage's layer, its earlier runs, and this one's steering


class Stage(NamedTuple):
    """Consecutive edits of a case that need only one fork. Most cases have one, however many layers they steer."""

    before: int  # the stage that it forks from
    layer: int
    runs: tuple[Run, ...]  # as far as the last token


class Slots(NamedTuple):
    """Two with the same source, history and offset are the same row."""

    token: Index
    position: Index  # from the end of the item's own tokens
    source: Index  # a slot
    above: Index  # the slot that it follows
    first: Index  # its stage's first token
    layer: Index
    steering: Index
    history: Index
    offset: Index  # in its run
    wave: Index  # how many stages come before its own


class Forks:
    """Stage 0 is the unsteered rows. `ends` has each case's last stage."""

    def __init__(self, stages: Sequence[Stage], ends: Sequence[int], choices: TokenTree) -> None:
        self._stages, self.ends, self._choices = stages, np.array(ends), choices
        self._before = np.array([0, *(stage.before for stage in stages)])
        self._counts = np.array([sum(run.length for run in stage.runs) for stage in stages], np.int64)
        self._first = np.concatenate([[np.iinfo(np.int64).min], -self._counts])
        self._shift = np.concatenate([[0], self._counts.cumsum()])
        self.count = int(self._shift[-1])

    def slots(self, stage: Any, tokens: Index) -> Index:
        """Before a stage's first token, those of the stage that it forks from."""
        while self.count and (earlier := tokens < self._first[stage]).any():
            stage = np.where(earlier, self._before[stage], stage)
        return np.asarray(self._shift[stage if self.count else 0 * stage] + tokens)

    def stages_at(self, fork_layers: tuple[int, ...]) -> Index:
        """[cases, layers]"""
        layers = np.array([NONE, *(one.layer for one in self._stages)])
        stages = self.ends[:, None].repeat(len(fork_layers), axis=1)
        while (later := layers[stages] > fork_layers).any():
            stages = np.where(later, self._before[stages], stages)
        return stages

    @cached_property
    def chain(self) -> list[tuple[int, int]]:
        """The first case's stages, each after its fork layer."""
        chain, stage = [], int(self.ends[0])
        while stage:
            chain.append((self._stages[stage - 1].layer, stage))
            stage = self._stages[stage - 1].before
        return [(NONE, 0), *reversed(chain)]

    @cached_property
    def table(self) -> Index:
        """The fields of `Slots`, stacked."""
        waves = [NONE]
        for one in self._stages:
            waves.append(waves[one.before] + 1)
        layers = np.array([NONE, *(one.layer for one in self._stages)])
        counts, steering, history = np.array([run for one in self._stages for run in one.runs]).T
        stage, run = np.repeat(np.arange(1, len(waves)), self._counts), np.repeat(np.arange(len(counts)), counts)
        token = np.arange(self.count) - self._shift[stage]
        nodes = len(self._choices.paths)
        node = np.maximum(token + nodes, 0)  # the prompt's last token is node 0
        position = np.minimum(token + nodes, 0) + np.array(list(map(len, self._choices.paths)))[node] - 1
        parent = np.where(node > 0, np.array(self._choices.parents)[node] - nodes, token - 1)
        slots = Slots(
            token=token,
            position=position,
            source=self.slots(self._before[stage], token),
            above=self.slots(stage, parent),
            first=self._first[stage],
            layer=layers[stage],
            steering=steering[run],
            history=history[run],
            offset=position - position[(counts.cumsum() - counts)[run]],
            wave=np.array(waves)[stage],
        )
        return np.stack(slots)


class Steerings:
    """A batch's cases, cut into stages. `edits` has what each steering does to a token; the first does nothing."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.edits: list[tuple[Edit, ...]] = [()]
        self._known: dict[tuple[Hashable, ...], int] = {(): 0}
        self._histories: dict[tuple[int, ...], int] = {}
        self._forks: dict[Hashable, Forks] = {}
        self._cases = [case for cases in {id(item.cases): item.cases for item in items}.values() for case in cases]

    def at(self, item: Item, position: int) -> int:
        """The steering of one token through all layers."""
        [case] = item.cases
        return self._steering([case[index] for index in cover(case, item.prompt_length).at(position)])

    def forks(self, item: Item, start: int) -> Forks:
        """For the tokens from `start` on."""
        choices, length = item.tree, len(item.tokens)
        coverage = cover_positions(item.cases.positions, item.prompt_length)
        firsts = [max(first, start) for first in coverage.firsts]
        runs = tuple((len(span), edits) for span, edits in coverage.runs(min(firsts, default=length), length + 1))
        alike = id(item.cases) if firsts else len(item.cases)
        if (key := (alike, choices.parents, tuple(length - first for first in firsts), runs)) not in self._forks:
            stages, ends = dict[Stage, int](), []
            for case in item.cases:
                last = 0
                for layer, its in self._stages(case, item.prompt_length, start, length + len(choices.paths) - 1):
                    last = stages.setdefault(Stage(last, layer, its), len(stages) + 1)
                ends.append(last)
            self._forks[key] = Forks(list(stages), ends, choices)
        return self._forks[key]

    def _stages(self, case: Case, prompt_length: int, start: int, stop: int) -> Iterator[tuple[int, tuple[Run, ...]]]:
        coverage, cuts = cover(case, prompt_length), list[tuple[int, range]]()
        for parting, edits in self._steps[id(case)]:
            first = max(min(coverage.firsts[index] for index in edits), start)
            # An edit that reaches further back forks anew, so that no row starts before its history does.
            if not cuts or first < cuts[-1][0] or len(parting) > 1:
                cuts.append((first, edits))
            else:
                cuts[-1] = (cuts[-1][0], range(cuts[-1][1].start, edits.stop))
        for first, edits in cuts:
            layer, runs = case[edits.start].site.fork_layer, list[Run]()
            for span, covering in coverage.runs(first, stop):
                steering = self._steering([case[index] for index in covering if index in edits])
                if runs and runs[-1].steering == steering:
                    runs[-1] = runs[-1]._replace(length=runs[-1].length + len(span))
                else:
                    key = (steering, *runs[-1]) if runs else (steering, layer)
                    runs.append(Run(len(span), steering, self._histories.setdefault(key, len(self._histories))))
            yield layer, tuple(runs)

    @cached_property
    def _steps(self) -> dict[int, list[tuple[set[int], range]]]:
        """Each case's edits by fork layer, with the ways in which the cases that began like it go on from there."""
        trie: dict[Hashable, int] = {}
        ways_on: dict[int, set[int]] = defaultdict(set)
        steps: dict[int, list[tuple[set[int], range]]] = {}
        for key, case in {id(case): case for case in self._cases}.items():
            node, done, steps[key] = 0, 0, []
            for _, group in groupby(case, lambda edit: edit.site.fork_layer):
                edits = tuple((edit.effect, edit.positions.text) for edit in group)
                steps[key].append((ways_on[node], range(done, done := done + len(edits))))
                ways_on[node].add(node := trie.setdefault((node, edits), len(trie) + 1))
            ways_on[node].add(NONE)
        return steps

    def _steering(self, edits: list[Edit]) -> int:
        number = self._known.setdefault(tuple(edit.effect for edit in edits), len(self._known))
        if number == len(self.edits):
            self.edits.append(tuple(edits))
        return number
