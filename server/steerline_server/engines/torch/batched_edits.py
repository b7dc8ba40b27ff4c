"""Applies many edits at one site in one go, each to rows of its own.

`edits/arithmetic.py` has one formula for all edits. It takes an edit's direction and a few *terms* from tables:

    (1 - erase) * state + shift

For an operator of rank one, the shift is a multiple of the direction, and the terms say which. Each other operator
computes its shift here.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch

from steerline_server.engines.edits.arithmetic import add, effect_tables, only_adds, rounded, steer
from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.edits.edit import Case, Edit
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
    common: Hashable = None  # what one shift takes from the first edit, for all of them
    if isinstance(operator, Subspace):
        common = operator.key  # its basis and its alpha
    elif isinstance(operator, Feature):
        common = operator.sae.content
    return type(operator).__name__, common, bool(edit.site.heads)


class EditTargets(NamedTuple):
    """The rows that are edited. Each array is [targets]."""

    places: Places  # among the site's states, ascending
    positions: Positions  # in the row's sequence
    edit: Entries  # which of the edits the row gets


class BatchedEdits:
    def __init__(self, edits: Sequence[Edit], targets: EditTargets, sites: ModelSites, device: torch.device) -> None:
        """The edits have the same `batching_key`. So each acts on the whole site, or each on a single head."""
        self.places = targets.places
        # An edit of one head sees the site's states as [rows * heads, a head's width], and acts on one such vector.
        site = edits[0].site
        self._vectors_per_row = sites.by_layer.parts_at(site.layer, site.component) if site.heads else 1
        self._width = sites.by_layer.at(site.layer, site.component) // self._vectors_per_row
        head_of_edit = np.array([_only_head(edit) for edit in edits])
        head = head_of_edit[targets.edit]
        self._vector_places = upload(targets.places * self._vectors_per_row + head, device)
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
        vector_places = self._vector_places[targets]
        if start:
            vector_places = vector_places - start * self._vectors_per_row
        states = all_vectors.index_select(0, vector_places).float()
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
        all_vectors.index_copy_(0, vector_places, rounded(moved, chunk.dtype))

    @cached_property
    def gates_were_open(self) -> list[bool]:
        """`opened`, read back from the device once for all targets. Ask only after the pass."""
        assert self.opened is not None  # as it is if any edit has a gate
        opened: list[bool] = self.opened.tolist()
        return opened

    def _make_shift(
        self, edits: Sequence[Edit], targets: EditTargets, head: Entries, device: torch.device
    ) -> _Shift | None:
        """Returns None for operators of rank one, whose shift is in the tables. `head` is [targets]."""
        operators = [edit.operator for edit in edits]  # all of one type
        if isinstance(operators[0], Subspace):
            return _subspace_shift(operators[0], device)
        if isinstance(operators[0], Feature):
            return _clamp_shift(cast("list[Feature]", operators), targets, device)
        if isinstance(operators[0], Patch):
            return self._patch_shift(cast("list[Patch]", operators), targets, head, device)
        return None

    def _patch_shift(self, patches: list[Patch], targets: EditTargets, head: Entries, device: torch.device) -> _Shift:
        """A patch has `erase` set, so its shift is the new state itself."""
        new_states = []
        for entry, position, its_head in zip(
            targets.edit.tolist(), targets.positions.tolist(), head.tolist(), strict=True
        ):
            patch = patches[entry]
            state = patch.states[patch.state_of_position[position]]
            new_states.append(state.reshape(self._vectors_per_row, -1)[its_head])
        on_the_device = upload(np.array(new_states), device)
        return lambda _, run: on_the_device[run]


class EditOnRun(NamedTuple):
    place: int  # of the edit in its case
    positions: range  # which are all edited alike
    applied: BatchedEdits


def edits_of_sequence(
    case: Case, prompt_length: int, fed: range, first_place: int, sites: ModelSites, device: torch.device
) -> Iterator[EditOnRun]:
    """Yields a case's edits, in order, for a sequence whose positions `fed` lie in turn from `first_place` on."""
    for run, covering in cover(case, prompt_length).runs(fed.start, fed.stop):
        positions = np.array(run)
        targets = EditTargets(first_place + positions - fed.start, positions, edit=np.zeros_like(positions))
        for place in covering:
            yield EditOnRun(place, run, BatchedEdits([case[place]], targets, sites, device))


def _only_head(edit: Edit) -> int:
    """A steer of several heads has become an edit for each. An edit of a whole site counts as having the one head 0."""
    [head] = edit.site.heads or (0,)
    return head


def _subspace_shift(subspace: Subspace, device: torch.device) -> _Shift:
    basis = upload(subspace.basis.unit, device)  # [directions, width], orthonormal
    return lambda states, _: -subspace.alpha * (states @ basis.T) @ basis


def _clamp_shift(clamps: list[Feature], targets: EditTargets, device: torch.device) -> _Shift:
    encoder = on_device(clamps[0].sae, device)
    features = upload(np.array([clamp.feature for clamp in clamps])[targets.edit], device)
    values = upload(np.array([clamp.value for clamp in clamps], np.float32)[targets.edit], device)
    return lambda states, run: encoder.clamping_shift(states, features[run], values[run])
