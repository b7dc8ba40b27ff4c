"""Phase 1: cuts each case into stages, each of which needs one fork.

A *stage* is some consecutive edits of a case. It forks after its first edit's fork layer, and has a row for each token
from the first that it steers to the item's end: a later token attends to a steered one, and so differs too. The rows
then stay, and take the stage's later edits as they pass those layers. So most cases have one stage, however many layers
they steer. The edits of a case that have one fork layer are a *group*. A group starts a new stage for two reasons:

- It reaches further back than the stage before. The tokens before that stage's first have no row of their own.
- It *parts ways* with another case, which had the same groups until now. The two can then share their earlier stages.

Items that are steered alike, counting from their ends, share one `StageLayout`. So a sweep's cases are gone through
once for all of its prompts.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from steerline_server.engines.edits.coverage import Coverage, Covering, cover, cover_positions
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.items import Item
from steerline_server.engines.planner.indices import NO_SLOT
from steerline_server.engines.planner.parting import EditGroup, group_edits
from steerline_server.engines.planner.plan import NO_STEERING, CachedPrefix, Steering
from steerline_server.engines.planner.stage_layout import UNSTEERED, UNSTEERED_STAGE, Stage, StageLayout, SteeredRun
from steerline_server.engines.token_tree import token_tree


class StagedItem(NamedTuple):
    item: Item
    prefix: CachedPrefix
    layout: StageLayout
    # The steering of its "unsteered" rows. It is NO_STEERING but for a decode step that shares its token with no other
    # item. Nothing would be saved by a fork there, so its one row takes all of its edits.
    own_steering: int


class StagedBatch(NamedTuple):
    items: list[StagedItem]
    steerings: list[Steering]  # each distinct one once, and the empty one first


def cut_into_stages(items: Sequence[Item], prefixes: Sequence[CachedPrefix]) -> StagedBatch:
    cutter = _StageCutter(items)
    decoded = [decoded_token(item, prefix) for item, prefix in zip(items, prefixes, strict=True)]
    times_decoded = Counter(decoded)
    staged = []
    for item, prefix, token in zip(items, prefixes, decoded, strict=True):
        if token is not None and times_decoded[token] == 1:
            staged.append(StagedItem(item, prefix, cutter.layout_without_stages, cutter.steerings.of_last_token(item)))
        else:
            staged.append(StagedItem(item, prefix, cutter.layout(item, prefix.first_planned), NO_STEERING))
    return StagedBatch(staged, cutter.steerings.all)


class DecodedToken(NamedTuple):
    """Decode steps for which this is equal have one token and one history, and can share a row until they fork."""

    previous_slot: int  # which stands for all of the earlier tokens, and their steering
    token: int


def decoded_token(item: Item, prefix: CachedPrefix) -> DecodedToken | None:
    """Returns None unless the item is a decode step, and the pool holds all of its tokens but the last."""
    if not item.is_decode_step or prefix.first_planned != len(item.tokens) - 1:
        return None
    previous_slot = int(prefix.steered[-1]) if len(prefix.steered) else NO_SLOT
    return DecodedToken(previous_slot, item.tokens[-1])


class Steerings:
    """Numbers a batch's steerings, so that edits with the same effects have the same number in all of its items."""

    def __init__(self) -> None:
        self.all: list[Steering] = [()]
        self._numbers: dict[Hashable, int] = {(): NO_STEERING}  # by the edits' effects

    def number(self, edits: Steering) -> int:
        effects = tuple(edit.effect for edit in edits)
        number = self._numbers.setdefault(effects, len(self.all))
        if number == len(self.all):
            self.all.append(edits)
        return number

    def of_last_token(self, item: Item) -> int:
        """Returns the number of the steering of a generation's last token."""
        assert item.stream is not None
        generation = item.stream.generation
        covering = generation.coverage.at(len(item.tokens) - 1)
        return self.number(tuple(generation.case[place] for place in covering))


@dataclass
class _Cut:
    """A stage of one case, in one item."""

    fork_layer: int
    first_position: int
    edits: range  # their places in the case


class _StageCutter:
    """Numbers steerings and steering histories for a whole batch, so that equal ones are equal in all its items."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._items = items
        self.steerings = Steerings()
        self._history_numbers: dict[Hashable, int] = {}
        self._layouts: dict[_LayoutKey, StageLayout] = {}

    @cached_property
    def layout_without_stages(self) -> StageLayout:
        """The layout of an item with one case and no continuation, none of whose rows forks."""
        return StageLayout([UNSTEERED_STAGE], last_stages=[UNSTEERED], tree=token_tree(()))

    def layout(self, item: Item, first_planned: int) -> StageLayout:
        key = _layout_key(item, first_planned)
        if key not in self._layouts:
            self._layouts[key] = self._new_layout(item, first_planned)
        return self._layouts[key]

    def _new_layout(self, item: Item, first_planned: int) -> StageLayout:
        # The tree's tokens count as further positions, whatever its shape: all that follows a prompt is steered alike.
        end = item.length_with_tree
        stage_numbers = {UNSTEERED_STAGE: UNSTEERED}  # cases that have a stage in common get the same number for it
        last_stages = []
        for case in item.cases:
            coverage = cover(case, item.prompt_length)
            stage_number = UNSTEERED
            for cut in _cuts(self._edit_groups[id(case)], coverage, first_planned):
                if cut.first_position < end:
                    runs = self._runs(case, cut, coverage, end)
                    stage = Stage(source=stage_number, fork_layer=cut.fork_layer, runs=runs)
                    stage_number = stage_numbers.setdefault(stage, len(stage_numbers))
            last_stages.append(stage_number)
        return StageLayout(list(stage_numbers), last_stages, item.tree)

    @cached_property
    def _edit_groups(self) -> dict[int, list[EditGroup]]:
        """The groups of every case in the batch, under the case's `id`."""
        case_lists = {id(item.cases): item.cases for item in self._items}  # a sweep's items all have the same list
        return group_edits(case for cases in case_lists.values() for case in cases)

    def _runs(self, case: Case, cut: _Cut, coverage: Coverage, end: int) -> tuple[SteeredRun, ...]:
        """Returns the stage's tokens, in the longest runs that its own edits steer alike."""
        runs: list[SteeredRun] = []
        for positions, covering in coverage.runs(cut.first_position, end):
            steering = self.steerings.number(tuple(case[place] for place in covering if place in cut.edits))
            if runs and runs[-1].steering == steering:  # only another stage's edits changed here
                runs[-1] = runs[-1]._replace(length=runs[-1].length + len(positions))
                continue
            # Two runs get the same steering history if their stages fork after the same layer, and steer alike from
            # their first token up to the run. Phase 3 shares rows on that, and itself compares what they fork from.
            previous_run = runs[-1] if runs else None  # whose own history stands for the runs before it
            history_key = (cut.fork_layer, previous_run, steering)
            steering_history = self._history_numbers.setdefault(history_key, len(self._history_numbers))
            runs.append(SteeredRun(len(positions), steering, steering_history))
        return tuple(runs)


def _cuts(groups: Sequence[EditGroup], coverage: Coverage, first_planned: int) -> list[_Cut]:
    """Joins a case's groups of edits into stages, by the rule at the top of this file."""
    cuts: list[_Cut] = []
    for group in groups:
        first_covered = min(coverage.firsts[place] for place in group.edits)
        first_position = max(first_covered, first_planned)
        if not cuts or first_position < cuts[-1].first_position or group.parts_ways:
            cuts.append(_Cut(group.fork_layer, first_position, group.edits))
        else:
            cuts[-1].edits = range(cuts[-1].edits.start, group.edits.stop)
    return cuts


class _LayoutKey(NamedTuple):
    """All that an item's layout depends on. It has no position that counts from the item's start."""

    cases_id: int
    tree_shape: tuple[int, ...]
    reaches: tuple[int, ...]  # for each distinct `positions` of its edits: from the first token covered to the end
    runs: tuple[tuple[int, Covering], ...]  # from the first steered token on: a length, and the `positions` that cover


def _layout_key(item: Item, first_planned: int) -> _LayoutKey:
    length = len(item.tokens)
    # A sweep's items share one list of cases. Items with a single case share the case, but not the list.
    cases_id = id(item.cases[0]) if len(item.cases) == 1 else id(item.cases)
    # Hundreds of edits have only a few distinct `positions`, and it is enough to know what each of those covers.
    coverage = cover_positions(item.cases.positions, item.prompt_length)
    first_positions = [max(first, first_planned) for first in coverage.firsts]
    # What follows the prompt is covered alike in every item with these cases, so the runs need not go beyond it.
    runs = coverage.runs(min(first_positions, default=length), length)
    return _LayoutKey(
        cases_id,
        tree_shape=item.tree.parents,
        reaches=tuple(length - first for first in first_positions),
        runs=tuple((len(positions), covering) for positions, covering in runs),
    )
