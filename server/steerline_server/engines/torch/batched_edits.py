"""Applies many edits at one site in one go, each to rows of its own."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from steerline_server.engines.edits.arithmetic import add, effect_tables, only_adds, rounded, steer
from steerline_server.engines.edits.edit import Edit
from steerline_server.engines.edits.operators import Feature, Patch, Subspace
from steerline_server.engines.planner.indices import Entries, Places, Positions
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.sae_encoder import on_device

# What an operator that is not of rank one adds. It takes the float32 states of a run of the targets, and that run.
_Shift = Callable[[torch.Tensor, slice], torch.Tensor]


def batching_key(edit: Edit) -> Hashable:
    """Edits at one site can be applied together if this is equal."""
    operator = edit.operator
    shared_weights: Hashable = None
    if isinstance(operator, Subspace):
        shared_weights = operator.key
    elif isinstance(operator, Feature):
        shared_weights = operator.sae.content
    return type(operator).__name__, shared_weights, bool(edit.site.heads)


class EditTargets(NamedTuple):
    """The rows that are edited. Each array is [targets]."""

    places: Places  # among the site's states, ascending
    positions: Positions  # in the row's sequence
    edit: Entries  # which of the edits the row gets


class BatchedEdits:
    def __init__(self, edits: Sequence[Edit], targets: EditTargets, sites: ModelSites, device: torch.device) -> None:
        """The edits have the same `batching_key`. So either each acts on one head, or each on the whole site."""
        self.places = targets.places
        # An edit of one head sees the site's states as [rows * heads, a head's width], and acts on one such vector.
        self._vectors_per_row = sites.heads if edits[0].site.heads else 1
        self._width = sites.widths[edits[0].site.component] // self._vectors_per_row
        head = np.array([edit.site.heads[0] if edit.site.heads else 0 for edit in edits])[targets.edit]
        self._vectors = upload(targets.places * self._vectors_per_row + head, device)
        self._edit_of_target = upload(targets.edit, device)

        self._tables = effect_tables(edits, self._width, device)
        self._shift = self._make_shift(edits, targets, head, device)
        self._only_adds = all(map(only_adds, edits))
        # [targets]: whether each one's gate was open, once it has been applied. None if no edit has a gate.
        self.opened: torch.Tensor | None = None
        if any(edit.gate for edit in edits):
            self.opened = torch.zeros(len(targets.places), dtype=torch.bool, device=device)

    def apply(self, chunk: torch.Tensor, start: int) -> None:
        """Edits the targets that lie in `chunk`, which is the site's states from the place `start` on."""
        first, stop = self.places.searchsorted([start, start + len(chunk)]).tolist()
        if first == stop:
            return
        targets = slice(first, stop)
        all_vectors = chunk.view(-1, self._width)
        vectors = self._vectors[targets]
        if start:
            vectors = vectors - start * self._vectors_per_row
        states = all_vectors.index_select(0, vectors).float()
        edit = self._edit_of_target[targets]
        directions = self._tables.directions.index_select(0, edit)
        terms = self._tables.terms.index_select(0, edit)

        if self._only_adds:
            moved = add(states, directions, terms)
        else:
            shift = None if self._shift is None else self._shift(states, targets)
            moved, opened = steer(states, directions, terms, shift)
            if self.opened is not None:
                self.opened[targets] = opened
        all_vectors.index_copy_(0, vectors, rounded(moved, chunk.dtype))

    def _make_shift(
        self, edits: Sequence[Edit], targets: EditTargets, head: Entries, device: torch.device
    ) -> _Shift | None:
        """Returns None for operators of rank one, whose tables say all. `head` is [targets]."""
        operators = [edit.operator for edit in edits]
        if isinstance(operators[0], Subspace):
            return _subspace_shift(operators[0], device)
        if isinstance(operators[0], Feature):
            return _clamp_shift([clamp for clamp in operators if isinstance(clamp, Feature)], targets, device)
        if isinstance(operators[0], Patch):
            patches = [patch for patch in operators if isinstance(patch, Patch)]
            return self._patch_shift(patches, targets, head, device)
        return None

    def _patch_shift(self, patches: list[Patch], targets: EditTargets, head: Entries, device: torch.device) -> _Shift:
        """A patch's table erases the state, so its shift is the new state itself."""
        new_states = []
        for entry, position, its_head in zip(
            targets.edit.tolist(), targets.positions.tolist(), head.tolist(), strict=True
        ):
            patch = patches[entry]
            state = patch.states[patch.rows[position]]
            new_states.append(state.reshape(self._vectors_per_row, -1)[its_head])
        on_the_device = upload(np.array(new_states), device)
        return lambda _, run: on_the_device[run]


def _subspace_shift(subspace: Subspace, device: torch.device) -> _Shift:
    basis = upload(subspace.basis.unit, device)  # [directions, width], orthonormal
    return lambda states, _: -subspace.alpha * (states @ basis.T) @ basis


def _clamp_shift(clamps: list[Feature], targets: EditTargets, device: torch.device) -> _Shift:
    encoder = on_device(clamps[0].sae, device)
    features = upload(np.array([clamp.feature for clamp in clamps])[targets.edit], device)
    values = upload(np.array([clamp.value for clamp in clamps], np.float32)[targets.edit], device)
    return lambda states, run: encoder.clamping_shift(states, features[run], values[run])
