"""Phase 5: finds the last layer at which each row is needed, from the rows that the items use.

Four rules carry a need from one row to another:

1. A row that gives a layer's output attends to its own keys and values in that layer.
2. Whoever uses a row's keys and values in a layer uses those of its ancestors too.
3. A row's keys and values in a layer are made from its output of the layer before.
4. A row that is needed when it forks is made from its source's output at that layer.

The rules are applied at and below a row's fork layer too, where it does not exist yet. That asks for nothing more than
its source needs there anyway. NO_LAYER and EMBEDDING are both -1, so a row that forks at the embedding meets rule 4
without needing any layer of its source.
"""

from typing import NamedTuple

import numpy as np

from steerline_server.engines.planner.forest import RowForest
from steerline_server.engines.planner.indices import NO_LAYER, NO_ROW, Layers
from steerline_server.engines.planner.uses import RowsAtLayers, Uses


class Liveness(NamedTuple):
    """Each array is [the draft's rows], and means what it does in a `Plan`."""

    last_output: Layers
    last_kv: Layers


def find_liveness(uses: Uses, forest: RowForest) -> Liveness:
    """`forest` is made from the draft's parents."""
    draft = uses.draft
    last_output = _last_layers(uses.outputs, draft.row_count)
    last_kv = _last_layers(uses.keys_and_values, draft.row_count)
    forks = np.flatnonzero(draft.source != NO_ROW)
    fork_layers = draft.fork_layer[forks]
    sources = draft.source[forks]

    # Each round takes the needs from forked rows to their sources. A token forks few times, so there are few rounds.
    while True:
        last_kv = np.maximum(last_kv, last_output)  # rule 1
        last_kv = forest.largest_in_subtree(last_kv)  # rule 2
        last_output = np.maximum(last_output, last_kv - 1)  # rule 3
        is_needed = last_output[forks] >= fork_layers
        source_falls_short = is_needed & (last_output[sources] < fork_layers)
        if not source_falls_short.any():
            return Liveness(last_output, last_kv)
        np.maximum.at(last_output, sources[source_falls_short], fork_layers[source_falls_short])  # rule 4


def _last_layers(used: RowsAtLayers, row_count: int) -> Layers:
    """Returns, for each row, the highest layer at which it is named, or NO_LAYER."""
    last = np.full(row_count, NO_LAYER)
    np.maximum.at(last, used.rows, used.layers)  # unlike an assignment, this counts each time that a row is named
    return last
