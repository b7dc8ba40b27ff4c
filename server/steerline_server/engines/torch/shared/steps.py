"""Turns a plan into index tensors, layer by layer. All are made before the model starts, so its loop never waits.

Each layer has four sets of rows. The *entering* rows are present before its block. Of those, the *running* rows get
their keys and values computed, and of those, the *attending* rows go through the whole block. The *leaving* rows are
present afterwards: all of the attending rows, and those that fork after this layer. A set's rows lie in a tensor in
ascending order, and `places` counts its members before any given row. For a member, that is its place in the tensor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from steerline_data.sites import Component
from steerline_server.engines.cache.transfers import Transfers
from steerline_server.engines.planner.indices import (
    EMBEDDING,
    NO_LAYER,
    NO_ROW,
    NO_SLOT,
    Places,
    Rows,
    Slots,
    int_array,
)
from steerline_server.engines.planner.plan import Plan
from steerline_server.engines.torch.attention.interface import AttentionBackend, Forest, LayerLayout
from steerline_server.engines.torch.batched_edits import BatchedEdits
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.shared.attention_reads import AttentionRead
from steerline_server.engines.torch.shared.kv_pool import PoolWrite
from steerline_server.engines.torch.shared.layer_rows import LayerRows, RowSet, embedded_rows, layer_rows
from steerline_server.engines.torch.shared.site_edits import edits_by_site
from steerline_server.engines.torch.site_hooks import SiteHook


class Forking(NamedTuple):
    """Makes the leaving rows' states from the block's output."""

    # The slots of the cached states that rows fork from, which are loaded and put after the output; or None.
    state_slots: torch.Tensor | None
    origins: torch.Tensor  # [leaving rows]: each one's place in that longer tensor


class LayerIndices(NamedTuple):
    """What one layer does, in the order in which it happens."""

    rows: LayerRows
    kv_only_places: torch.Tensor | None  # among the entering rows; None if there is no KV-only row
    attending_places: torch.Tensor | None  # among the entering rows; None if all of them attend
    forest: Forest | None  # of the running rows; None if there are none
    layout: LayerLayout | None  # None if no row runs
    kv_write: PoolWrite | None  # from places among the running rows
    forking: Forking | None  # None if no row forks
    state_write: PoolWrite | None  # from places among the leaving rows


class LayerStep(NamedTuple):
    indices: LayerIndices  # which consecutive layers may share
    hooks: dict[Component, SiteHook]  # for the sites at which something happens
    attention_reads: list[AttentionRead]

    def hook(self, component: Component) -> SiteHook:
        """Returns the site's hook, after making it if there is none."""
        return self.hooks.setdefault(component, SiteHook())


def make_steps(
    plan: Plan, transfers: Transfers, attention: AttentionBackend, sites: ModelSites, device: torch.device
) -> list[LayerStep]:
    """Returns a step for each layer up to the last that any row needs. Their hooks have the edits, and no reads yet."""
    indexer = _Indexer(plan, transfers, attention, device)
    layers_with_changes = indexer.layers_with_changes()
    steps: list[LayerStep] = []
    present = embedded_rows(plan)
    for layer in range(plan.last_kv.max(initial=NO_LAYER) + 1):
        if layer in layers_with_changes:  # as layer 0 always is. Any other layer takes the indices of the one before.
            indices = indexer.indices(layer, layer_rows(plan, layer, present))
            present = indices.rows.leaving
        steps.append(LayerStep(indices, hooks={}, attention_reads=[]))
    _add_edits(steps, plan, sites, device)
    return steps


def _add_edits(steps: Sequence[LayerStep], plan: Plan, sites: ModelSites, device: torch.device) -> None:
    for site, groups in edits_by_site(plan.steerings).items():
        if site.layer >= len(steps):  # it is above all that is read
            continue
        step = steps[site.layer]
        rows_at_site = step.indices.rows.at(site.component)
        for group in groups:  # each is edits that one operation can apply together
            targets = group.targets(plan, rows_at_site)
            if len(targets.places):
                step.hook(site.component).edits.append(BatchedEdits(group.edits, targets, sites, device))


class _Indexer:
    def __init__(self, plan: Plan, transfers: Transfers, attention: AttentionBackend, device: torch.device) -> None:
        self._plan = plan
        self._attention = attention
        self._device = device
        self._slots_to_load = transfers.slots_to_load  # of each cached token's states, by the token's own slot
        # The transfers, as arrays. Each is [writes], but for the states' slots, which are [writes, slots of a state].
        self._kv_rows = int_array(transfers.kv_writes.rows)
        self._kv_slots = int_array(transfers.kv_writes.slots)
        self._kv_first_layers = int_array(transfers.kv_writes.first_layers)
        self._kv_last_layers = int_array(transfers.kv_writes.last_layers)
        self._state_rows = int_array(transfers.state_writes.rows)
        self._state_write_slots = np.array(transfers.state_writes.slots, np.int64)
        self._state_last_layers = int_array(transfers.state_writes.last_layers)

    def layers_with_changes(self) -> set[int]:
        """Returns the layers whose indices may differ from those of the layer before, and some past the last."""
        plan = self._plan
        forks = np.unique(plan.fork_layer[plan.fork_layer != EMBEDDING])
        ends = np.unique(
            np.concatenate([plan.last_output, plan.last_kv, self._kv_last_layers, self._state_last_layers])
        )
        changes = [
            forks,  # where a row leaves for the first time,
            forks + 1,  # and then enters
            np.unique(self._kv_first_layers),
            ends + 1,  # where a row or a write is no longer needed. The row still enters that layer,
            ends + 2,  # and is gone from the next.
        ]
        return {0, *np.concatenate(changes).tolist()}

    def indices(self, layer: int, rows: LayerRows) -> LayerIndices:
        attends = rows.attending.is_member[rows.running.rows]  # [running rows]
        kv_only_places = None
        if len(rows.attending) < len(rows.running):
            kv_only_places = self._upload(rows.entering.places(rows.running.rows[~attends]))
        attending_places = None
        if len(rows.attending) < len(rows.entering):
            attending_places = self._upload(rows.entering.places(rows.attending.rows))
        forest = None
        layout = None
        if len(rows.running):
            forest = self._forest(rows.running)
            layout = self._attention.lay_out(
                forest, kv_only=np.flatnonzero(~attends), attending=np.flatnonzero(attends)
            )
        return LayerIndices(
            rows=rows,
            kv_only_places=kv_only_places,
            attending_places=attending_places,
            forest=forest,
            layout=layout,
            kv_write=self._kv_write(layer, rows.running),
            forking=self._forking(layer, rows),
            state_write=self._state_write(layer, rows.leaving),
        )

    def _forest(self, running: RowSet) -> Forest:
        """Returns the running rows alone, numbered by their places. The ancestors of a running row all run too."""
        plan = self._plan
        parent = plan.parent[running.rows]
        return Forest(
            subtree_end=running.places(plan.subtree_end[running.rows]),  # the first running row from there on
            parent=np.where(parent == NO_ROW, NO_ROW, running.places(parent)),
            position=plan.position[running.rows],
            prefix=plan.prefix[running.rows],  # each row's entry in the list below
            prefixes=plan.prefixes,
        )

    def _forking(self, layer: int, rows: LayerRows) -> Forking | None:
        if len(rows.leaving) == len(rows.attending):
            return None
        plan = self._plan
        leaving = rows.leaving.rows
        forks_here = plan.fork_layer[leaving] == layer
        from_row = forks_here & (plan.source[leaving] != NO_ROW)
        from_pool = forks_here & (plan.source_slot[leaving] != NO_SLOT)

        copied = np.where(from_row, plan.source[leaving], leaving)  # a row that does not fork is a copy of itself
        origins = rows.attending.places(copied)  # which is right for all but the rows that fork from the pool
        if not from_pool.any():
            return Forking(state_slots=None, origins=self._upload(origins))
        token_slots, place_among_loaded = np.unique(plan.source_slot[leaving[from_pool]], return_inverse=True)
        origins[from_pool] = len(rows.attending) + place_among_loaded
        state_slots = np.concatenate([self._slots_to_load[slot] for slot in token_slots.tolist()])
        return Forking(self._upload(state_slots), self._upload(origins))

    def _kv_write(self, layer: int, running: RowSet) -> PoolWrite | None:
        writes = np.flatnonzero((self._kv_first_layers <= layer) & (layer <= self._kv_last_layers))
        if len(writes) == 0:
            return None
        return self._pool_write(self._kv_rows[writes], running, self._kv_slots[writes])

    def _state_write(self, layer: int, leaving: RowSet) -> PoolWrite | None:
        writes = np.flatnonzero(layer <= self._state_last_layers)
        if len(writes) == 0:
            return None
        slots = self._state_write_slots[writes].ravel()
        return self._pool_write(self._state_rows[writes], leaving, slots)

    def _pool_write(self, rows: Rows, present: RowSet, slots: Slots) -> PoolWrite:
        places = None if np.array_equal(rows, present.rows) else self._upload(present.places(rows))
        return PoolWrite(places, self._upload(slots))

    def _upload(self, indices: Places | Slots) -> torch.Tensor:
        return upload(indices, self._device)
