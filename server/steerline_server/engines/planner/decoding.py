"""The plan of a batch that only extends its generations, which most steps do. It needs none of the phases.

Each item has one row: its last token, with all of its edits, after a cached prefix of its own and through every layer.
tests/server/planner/test_against_the_slow_planner.py holds this to the same plain planner as the phases.
"""

from collections.abc import Sequence

import numpy as np

from steerline_server.engines.items import Item
from steerline_server.engines.planner.indices import EMBEDDING, NO_ROW, NO_SLOT, int_array
from steerline_server.engines.planner.plan import CachedPrefix, Plan, Version
from steerline_server.engines.planner.stages import Steerings, decoded_token


def only_extends(items: Sequence[Item], prefixes: Sequence[CachedPrefix]) -> bool:
    """Says whether each item is a decode step after a cached prefix, and no two could share a row."""
    decoded = set(map(decoded_token, items, prefixes))
    all_are_distinct_steps = None not in decoded and len(decoded) == len(items)
    return bool(items) and all_are_distinct_steps and all(prefix.first_planned for prefix in prefixes)


def plan_extension(items: Sequence[Item], prefixes: Sequence[CachedPrefix], layers: int) -> Plan:
    """Row `i` is that of item `i`."""
    count = len(items)
    rows = np.arange(count)
    steerings = Steerings()
    steering = int_array([steerings.of_last_token(item) for item in items])
    # A step reads its one row at each of its sites, under its one case.
    site_counts = [len(item.readouts[0].sites_read(layers)) for item in items]
    rows_read = rows[:, None, None, None].repeat(max(site_counts), 2)  # [steps, cases, the most sites, tokens]
    return Plan(
        token=int_array([item.tokens[-1] for item in items]),
        position=int_array([prefix.first_planned for prefix in prefixes]),
        parent=np.full(count, NO_ROW),
        subtree_end=rows + 1,
        prefix=rows,
        fork_layer=np.full(count, EMBEDDING),
        source=np.full(count, NO_ROW),
        source_slot=np.full(count, NO_SLOT),
        steering=steering,
        last_output=np.full(count, layers - 1),
        last_kv=np.full(count, layers - 1),
        prefixes=[prefix.steered for prefix in prefixes],
        steerings=steerings.all,
        reads=[[rows_read[row, :, :sites]] for row, sites in enumerate(site_counts)],
        versions=[[Version(EMBEDDING, row)] for row in rows[:, None]],
    )
