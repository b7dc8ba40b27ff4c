"""Phase 6: numbers the rows depth first, takes the cached rows out, and so turns the draft into a plan.

Depth first, a row's descendants come right after it. So one comparison says whether a row attends to another, and a run
of consecutive rows has nearly all of its history in common.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from steerline_server.engines.planner.draft import Draft
from steerline_server.engines.planner.forest import RowForest
from steerline_server.engines.planner.indices import NO_ENTRY, NO_ROW, NO_SLOT, Entries, Rows, Slots
from steerline_server.engines.planner.liveness import Liveness
from steerline_server.engines.planner.plan import Plan, Steering, Version
from steerline_server.engines.planner.uses import Uses


def number_rows(
    uses: Uses, liveness: Liveness, forest: RowForest, cached_slots: Mapping[int, Slots], steerings: list[Steering]
) -> Plan:
    """`forest` is made from the draft's parents.

    `cached_slots` has, for each cached row, the slots by position of a prefix that has its token, and may go on beyond.
    """
    draft = uses.draft
    order = forest.depth_first_order()
    order = order[~draft.is_cached[order]]  # [the plan's rows]: the draft's row for each
    plan_row = np.full(draft.row_count, NO_ROW)  # [the draft's rows]: the plan's row for each; NO_ROW if it is cached
    plan_row[order] = np.arange(len(order))

    def renumbered(rows: Rows) -> Rows:
        """A cached parent or source becomes NO_ROW. The plan names it in `prefix` or `source_slot` instead."""
        return np.where(rows == NO_ROW, NO_ROW, plan_row[rows])  # NO_ROW is -1, so it looks up something, to no effect

    draft_source = draft.source[order]
    prefixes = _cached_prefixes(draft, forest.roots()[order], cached_slots)
    return Plan(
        token=draft.token[order],
        position=draft.position[order],
        parent=renumbered(draft.parent[order]),
        # A cached row is always a root, so taking those out changes no other row's subtree.
        subtree_end=np.arange(len(order)) + forest.subtree_sizes[order],
        prefix=prefixes.of_row,
        fork_layer=draft.fork_layer[order],
        source=renumbered(draft_source),
        source_slot=np.where(draft_source == NO_ROW, NO_SLOT, draft.slot[draft_source]),
        steering=draft.steering[order],
        last_output=liveness.last_output[order],
        last_kv=liveness.last_kv[order],
        prefixes=prefixes.slots,
        steerings=steerings,
        reads=_by_readout(plan_row[uses.outputs.rows], uses.read_shapes),
        versions=[  # in which a token that is cached gets NO_ROW
            [Version(version.fork_layer, plan_row[version.rows]) for version in item_versions]
            for item_versions in uses.versions
        ],
    )


class _Prefixes(NamedTuple):
    slots: list[Slots]  # of each prefix, by position
    of_row: Entries  # [the plan's rows]: an entry of `slots`, or NO_ENTRY


def _cached_prefixes(draft: Draft, roots: Rows, cached_slots: Mapping[int, Slots]) -> _Prefixes:
    """`roots` has the draft's root of each of the plan's rows. A cached root is the last token of a prefix."""
    has_prefix = draft.is_cached[roots]
    cached_roots, entries = np.unique(roots[has_prefix], return_inverse=True)
    of_row = np.full(len(roots), NO_ENTRY)
    of_row[has_prefix] = entries
    slots = [cached_slots[root][: draft.position[root] + 1] for root in cached_roots.tolist()]
    return _Prefixes(slots, of_row)


def _by_readout(rows: Rows, shapes: list[list[tuple[int, ...]]]) -> list[list[Rows]]:
    """Cuts the flat rows of all reads into an array for each item and each of its readouts."""
    reads = []
    start = 0
    for item_shapes in shapes:
        item_reads = []
        for shape in item_shapes:
            stop = start + math.prod(shape)
            item_reads.append(rows[start:stop].reshape(shape))
            start = stop
        reads.append(item_reads)
    return reads
