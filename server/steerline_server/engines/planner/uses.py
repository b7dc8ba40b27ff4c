"""Phase 4: finds which rows the items themselves use, and up to which layer.

A readout uses the output of the rows that it reads. The cache uses the keys and values of an item that has one case,
since it may store them for a later batch or for the generation's next step.

The last phase left a *line*: one flat array with the row of every stage token of every item. An item's layout names its
stage tokens by *offsets* from the item's *origin* in that line. It is asked for a token by the token's *back*, which is
how far back it is from the end of the item's own tokens followed by those that its tree adds. The last is 1 back.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steerline_server.engines.items import Item
from steerline_server.engines.planner.distinct import distinct
from steerline_server.engines.planner.draft import Draft
from steerline_server.engines.planner.forks import ForkedRows
from steerline_server.engines.planner.indices import NO_ROW, Layers, Rows, int_array, joined
from steerline_server.engines.planner.plan import NO_STEERING, Version
from steerline_server.engines.planner.stages import StagedItem
from steerline_server.engines.readouts.base import Readout


class RowsAtLayers(NamedTuple):
    """Row `rows[i]` is used at layer `layers[i]`. A row may be named many times."""

    rows: Rows
    layers: Layers


class Uses(NamedTuple):
    """All rows here are rows of `draft`."""

    draft: Draft
    outputs: RowsAtLayers  # the reads of each item's readouts in turn, each flattened from its shape
    read_shapes: list[list[tuple[int, ...]]]  # for each item and each of its readouts: cases, sites and tokens
    keys_and_values: RowsAtLayers
    versions: list[list[Version]]  # for each item


def find_uses(items: Sequence[StagedItem], forked: ForkedRows, layers: int) -> Uses:
    read_entries = []  # places in the line
    read_layers = []
    read_shapes = []
    versions = []
    for staged, origin in zip(items, forked.origins, strict=True):
        shapes = []
        for readout in staged.item.readouts:
            sites = tuple(readout.sites_read(layers))
            backs = _backs_read(staged.item, readout)
            read = staged.layout.read_offsets(sites, backs)
            read_entries.append(origin + read.offsets)
            read_layers.append(read.layers)
            shapes.append(read.shape)
        read_shapes.append(shapes)
        versions.append(_versions(staged, forked.line, origin))

    outputs = RowsAtLayers(forked.line[joined(read_entries)], joined(read_layers))
    uses = Uses(forked.draft, outputs, read_shapes, _stored_keys(items, versions, layers), versions)
    return _with_loaded_rows(uses)


def _backs_read(item: Item, readout: Readout) -> tuple[int, ...]:
    """Returns the backs of the tokens that a readout reads."""
    tree = item.tree
    end = item.length_with_tree
    backs = [end - position for position in readout.positions_read]
    node_0_back = len(tree.added_tokens) + 1  # node 0 is the item's last own token, and the other nodes follow it
    for continuation in readout.continuations:
        backs += [node_0_back - node for node in tree.nodes_along(continuation)]
    return tuple(backs)


def _versions(staged: StagedItem, line: Rows, origin: int) -> list[Version]:
    """Returns the item's versions, by fork layer. Each has its tokens from the first planned to the last that is read.

    That is never none, since a token that is read is always planned. A prefill counts as reading its last token.
    """
    end = staged.item.length_with_tree
    first_back = end - staged.prefix.first_planned
    last_back = end - staged.item.read_span[-1]
    of_layout = staged.layout.version_offsets(range(first_back, last_back - 1, -1))
    return [Version(version.fork_layer, line[origin + version.offsets]) for version in of_layout]


def _stored_keys(items: Sequence[StagedItem], versions: Sequence[list[Version]], layers: int) -> RowsAtLayers:
    """Names one row for each item with one case: the last row of the version that runs through its last layer.

    The next phase finds from that row all of the earlier tokens and versions. A cached row needs nothing more.
    """
    rows = []
    last_layers = []
    for staged, item_versions in zip(items, versions, strict=True):
        if len(staged.item.cases) == 1:
            last_layer = staged.item.last_layer(layers)
            # The unsteered version is always among these, since it exists from the embedding on.
            running = [version for version in item_versions if version.fork_layer < last_layer]
            rows.append(running[-1].rows[-1])
            last_layers.append(last_layer)
    return RowsAtLayers(int_array(rows), int_array(last_layers))


def _with_loaded_rows(uses: Uses) -> Uses:
    """Gives each read of a cached token a row to read instead, since a cached row is in no layer's tensor.

    Such a *loaded row* forks from the cached one at the layer that is read, has no history, and goes no further. So
    it holds that block's output. No other site is read from a cached token: the cache ends the prefix before it.
    """
    outputs = uses.outputs
    cached_reads = np.flatnonzero(uses.draft.is_cached[outputs.rows])
    if len(cached_reads) == 0:
        return uses
    equal = distinct(outputs.rows[cached_reads], outputs.layers[cached_reads])  # which can share one new row
    examples = cached_reads[equal.examples]  # one read for each new row
    rows = outputs.rows.copy()
    rows[cached_reads] = uses.draft.row_count + equal.group
    draft = uses.draft.with_forks(
        source=outputs.rows[examples],
        fork_layer=outputs.layers[examples],
        parent=np.full(len(examples), NO_ROW),
        steering=np.full(len(examples), NO_STEERING),
    )
    return uses._replace(draft=draft, outputs=RowsAtLayers(rows, outputs.layers))
