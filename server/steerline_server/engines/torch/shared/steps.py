"""A plan, layer by layer, as index tensors. All are made before the model starts, so its loop never waits on us."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from steerline_data.sites import Component
from steerline_server.engines.cache.batch import Transfers
from steerline_server.engines.edits.edit import Edit
from steerline_server.engines.planner.plan import Plan, pooled
from steerline_server.engines.planner.trees import NONE, Index
from steerline_server.engines.torch.attention.interface import AttentionBackend, Forest, LayerLayout
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.site_hooks import Turn, Visit, batching_key


class Moves(NamedTuple):
    """Rows, by their places among those at hand, and the pool's cells for each."""

    places: torch.Tensor
    cells: torch.Tensor


@dataclass(frozen=True)
class Step:
    """One layer, in the order in which things happen."""

    lend: torch.Tensor | None  # among the rows at hand, those of which only keys and values are needed
    keep: torch.Tensor | None  # those that go through the whole block; None for all
    layout: LayerLayout | None  # None if no row does either
    store_kv: Moves | None  # places in the KV buffer
    load: torch.Tensor | None  # cells of the states that come from the pool, which follow the block's output
    fork: torch.Tensor | None  # the rows at hand from now on, with a copy for each that forks here
    store_states: Moves | None
    # The plan's rows that are at hand before the block, that go through all of it, and that are at hand afterwards.
    before: Index
    inside: Index
    after: Index
    visits: dict[Component, Visit] = field(default_factory=lambda: defaultdict(Visit))

    def rows_at(self, component: Component) -> Index:
        return self.before if component == "resid_pre" else self.after if component == "resid_post" else self.inside


def make_steps(
    plan: Plan, attention: AttentionBackend, sites: ModelSites, device: torch.device, transfers: Transfers
) -> tuple[Index, list[Step]]:
    """The rows to embed, and a step for each layer up to the deepest needed."""

    def on_device(index: Index) -> torch.Tensor:
        return upload(index, device)

    def moves(places: Index, cells: Index) -> Moves | None:
        return Moves(on_device(places), on_device(cells.ravel())) if len(places) else None

    turns_at = _turns(plan)
    kv_row, kv_cell, kv_first, kv_last = np.array(transfers.kv, np.int64).reshape(-1, 4).T
    states = np.array(transfers.states or np.zeros((0, 3)), np.int64)
    # Rows are dropped in the layer after a bound. From the next on, the same rows do the same things, and one step's
    # tensors serve those that follow.
    bounds = np.concatenate([plan.fork_layer, plan.last_output, plan.last_kv, kv_first, kv_last, states[:, 1]])
    changes = {
        0,
        *(layer + after for layer in (np.flatnonzero(np.bincount(bounds + 1)) - 1).tolist() for after in (0, 1, 2)),
    }

    embedded = at_hand = np.flatnonzero((plan.fork_layer == NONE) & (plan.last_kv >= 0))
    places = np.full(len(plan.end) + 1, NONE)  # of some rows among themselves; the last entry is for NONE
    steps: list[Step] = []
    for layer in range(plan.last_kv.max(initial=NONE) + 1):
        before = at_hand
        if layer in changes:
            runs, attends = plan.last_kv[at_hand] >= layer, plan.last_output[at_hand] >= layer
            running, finished = at_hand[runs], at_hand[attends]
            lend = on_device(np.flatnonzero(runs & ~attends)) if len(finished) < len(running) else None
            keep = on_device(np.flatnonzero(attends)) if len(finished) < len(at_hand) else None
            layout = None
            if len(running):
                places[running] = np.arange(len(running))
                # A subtree ends before the first running row from its end on.
                earlier = np.repeat(np.arange(len(running) + 1), np.diff(running, prepend=NONE, append=len(plan.end)))
                links = earlier[plan.end[running]], places[plan.parent[running]]
                forest = Forest(*links, plan.position[running], plan.past[running], plan.pasts)
                layout = attention.lay_out(forest, np.flatnonzero(~attends[runs]), np.flatnonzero(attends[runs]))
            stored = (kv_first <= layer) & (layer <= kv_last)
            store_kv = moves(places[kv_row[stored]], kv_cell[stored])

            at_hand = np.flatnonzero((plan.fork_layer <= layer) & (plan.last_output >= layer))
            load = fork = None
            if len(at_hand) > len(finished):
                origins = np.where(plan.fork_layer[at_hand] == layer, plan.source[at_hand], at_hand)
                places[finished] = np.arange(len(finished))
                copied = places[np.maximum(origins, NONE)]
                if (pooling := origins < 0).any():
                    loaded, which = np.unique(origins[pooling], return_inverse=True)
                    load = on_device(np.concatenate([transfers.loads[cell] for cell in pooled(loaded).tolist()]))
                    copied[pooling] = len(finished) + which
                fork = on_device(copied)
            kept = states[states[:, 1] >= layer]
            store_states = moves(at_hand.searchsorted(kept[:, 0]), kept[:, 2:])
        step = Step(lend, keep, layout, store_kv, load, fork, store_states, before, finished, at_hand)
        for component, orders in turns_at.get(layer, {}).items():
            rows, shape = step.rows_at(component), (sites.heads, sites.widths[component])
            for entry_of, edits in (group for groups in orders for group in groups.values()):
                chosen = entry_of[plan.steering[rows]]
                if len(steered := np.flatnonzero(chosen != NONE)):
                    turn = Turn(edits, chosen[steered], steered, plan.position[rows[steered]], shape, device)
                    step.visits[component].turns.append(turn)
        steps.append(step)
    return embedded, steps


_Groups = dict[Hashable, tuple[Index, list[Edit]]]  # by `batching_key`: each steering's entry or NONE, and the edits


def _turns(plan: Plan) -> dict[int, dict[Component, list[_Groups]]]:
    """For each site, the edits that the steerings have first there, those that they have second, and so on."""
    turns: dict[int, dict[Component, list[_Groups]]] = defaultdict(lambda: defaultdict(list))
    entries: dict[tuple[Hashable, int], int] = {}
    for steering, edits in enumerate(plan.steerings):
        taken: dict[tuple[int, Component], int] = defaultdict(int)
        for edit in edits:
            layer, component, _ = edit.site
            orders, order = turns[layer][component], taken[layer, component]
            taken[layer, component] += 1
            if order == len(orders):
                orders.append({})
            if (key := batching_key(edit)) not in orders[order]:
                orders[order][key] = np.full(len(plan.steerings), NONE), []
            entry_of, group = orders[order][key]
            entry_of[steering] = entry = entries.setdefault((edit.effect, order), len(group))
            if entry == len(group):
                group.append(edit)
    return turns
