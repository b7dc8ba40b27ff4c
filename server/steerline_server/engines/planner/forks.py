"""Phase 3: makes the steered rows, for all items at once.

The stage tokens of all items are laid in one *line*, item after item. Each item has one entry for what its first
token follows, then its unsteered tokens, and then its steered ones, which start at its *origin*. Its layout names them
all by offsets from that origin, negative or not. This phase finds the row of each.

Two steered stage tokens are the same row if they have

- the same *source*, which is the row that they fork from, and so the same token, position, and state up to the fork;
- the same *anchor*, which is the row that their stage's first token follows, so that both stages start at one place;
- the same *steering history*, which is a number that stands, throughout the batch, for a stage's fork layer and its
  steering of each token up to this one.

For then the two have the same state at every layer. That is how prompts with a common start share steered rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steerline_server.engines.planner.distinct import distinct
from steerline_server.engines.planner.draft import Draft
from steerline_server.engines.planner.indices import NO_ROW, Counts, Entries, Layers, Rows, joined
from steerline_server.engines.planner.stages import StagedItem
from steerline_server.engines.planner.unsteered import UnsteeredRows


class ForkedRows(NamedTuple):
    draft: Draft
    line: Rows  # [stage tokens of all items]: the row of each
    origins: list[int]  # for each item, the entry of `line` from which its layout's offsets count


class _SteeredEntries(NamedTuple):
    """The `SteeredTokens` of all items, with entries of the line in place of offsets. Each is [steered tokens]."""

    own: Entries
    source: Entries
    parent: Entries
    anchor: Entries
    fork_layer: Layers
    fork_depth: Counts  # how many times the token had forked before this stage; 0 if its source is unsteered
    steering: Entries  # of the batch's steerings
    steering_history: Entries


def fork_rows(items: Sequence[StagedItem], unsteered: UnsteeredRows) -> ForkedRows:
    start = _line_of_unsteered_rows(items, unsteered)
    if not any(staged.layout.steered_count for staged in items):
        return start
    draft = start.draft
    line = start.line
    steered = _steered_entries(items, start.origins)

    # A stage token's source and anchor have forked fewer times than it has, so an earlier round has found their rows.
    for fork_depth in range(steered.fork_depth.max() + 1):
        tokens = np.flatnonzero(steered.fork_depth == fork_depth)
        source_rows = line[steered.source[tokens]]
        anchor_rows = line[steered.anchor[tokens]]
        equal = distinct(source_rows, anchor_rows, steered.steering_history[tokens])
        line[steered.own[tokens]] = draft.row_count + equal.group

        # A parent may have forked as often as its child. So it is looked up only now, when this round has its rows.
        examples = tokens[equal.examples]  # one stage token for each new row
        draft = draft.with_forks(
            source=source_rows[equal.examples],
            fork_layer=steered.fork_layer[examples],
            parent=line[steered.parent[examples]],
            steering=steered.steering[examples],
        )
    return ForkedRows(draft, line, start.origins)


def _line_of_unsteered_rows(items: Sequence[StagedItem], unsteered: UnsteeredRows) -> ForkedRows:
    """Lays out the line, with NO_ROW for each steered stage token."""
    line: list[int] = []
    origins = []
    for staged, rows in zip(items, unsteered.of_item, strict=True):
        line += [rows.cached_before_first, *rows.own_tokens, *rows.continuation_tokens]
        origins.append(len(line))
        line += [NO_ROW] * staged.layout.steered_count
    return ForkedRows(unsteered.draft, np.array(line, np.int64), origins)


def _steered_entries(items: Sequence[StagedItem], origins: Sequence[int]) -> _SteeredEntries:
    counts = [staged.layout.steered_count for staged in items]
    tokens = [staged.layout.steered_tokens for staged in items if staged.layout.steered_count]
    origin = np.repeat(origins, counts)  # of each steered token's item
    return _SteeredEntries(
        own=origin + joined([np.arange(count) for count in counts]),
        source=origin + joined([of_item.source for of_item in tokens]),
        parent=origin + joined([of_item.parent for of_item in tokens]),
        anchor=origin + joined([of_item.anchor for of_item in tokens]),
        fork_layer=joined([of_item.fork_layer for of_item in tokens]),
        fork_depth=joined([of_item.fork_depth for of_item in tokens]),
        steering=joined([of_item.steering for of_item in tokens]),
        steering_history=joined([of_item.steering_history for of_item in tokens]),
    )
