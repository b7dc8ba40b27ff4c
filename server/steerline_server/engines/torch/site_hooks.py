"""What happens to the states at one site: edits in turn, and then reads. The shared and the plain path do it alike.

A site's rows may come in several runs. All indices are made beforehand, so that a visit never waits on the device.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from steerline_server.engines.edits.arithmetic import add, effect_tables, only_adds, rounded, steer
from steerline_server.engines.edits.edit import Edit
from steerline_server.engines.edits.operators import Feature, Patch, Subspace
from steerline_server.engines.planner.trees import Index
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.sae_encoder import on_device

_Shift = Callable[[torch.Tensor, slice], torch.Tensor]  # from the float32 states of some of a turn's rows


def batching_key(edit: Edit) -> Hashable:
    """Edits with the same one can be in one Turn."""
    operator = edit.operator
    own = operator.key if isinstance(operator, Subspace) else isinstance(operator, Feature) and operator.sae.content
    return type(operator).__name__, own, bool(edit.site.heads)


class Turn:
    """The row at `places[i]`, which ascend, is at `positions[i]` in its sequence and gets `edits[which[i]]`."""

    def __init__(
        self,
        edits: Sequence[Edit],
        which: Index,
        places: Index,
        positions: Index,
        shape: tuple[int, int],  # the site's heads, and its width
        device: torch.device,
    ) -> None:
        self.places, self._parts = places, shape[0] if edits[0].site.heads else 1
        self._width = shape[1] // self._parts
        part = np.array([sum(edit.site.heads) for edit in edits])[which]
        self._index, self._which = upload(places * self._parts + part, device), upload(which, device)
        self._directions, self._terms = effect_tables(edits, self._width, device)
        self._shift = self._shift_of(edits, which, positions, part, device)
        self._only_adds = all(map(only_adds, edits))
        gated = any(edit.gate for edit in edits)
        self.opened = torch.zeros(len(places), dtype=torch.bool, device=device) if gated else None

    def apply(self, x: torch.Tensor, start: int) -> None:
        own = slice(*self.places.searchsorted([start, start + len(x)]).tolist())
        if own.start == own.stop:
            return
        x, which = x.view(-1, self._width), self._which[own]
        index = self._index[own] - start * self._parts if start else self._index[own]
        states = x.index_select(0, index).float()
        tables = self._directions.index_select(0, which), self._terms.index_select(0, which)
        if self._only_adds:
            moved = add(states, *tables)
        else:
            moved, opened = steer(states, *tables, self._shift(states, own) if self._shift else None)
            if self.opened is not None:
                self.opened[own] = opened
        x.index_copy_(0, index, rounded(moved, x.dtype))

    def _shift_of(
        self, edits: Sequence[Edit], which: Index, positions: Index, part: Index, device: torch.device
    ) -> _Shift | None:
        first = edits[0].operator
        if isinstance(first, Subspace):
            basis = upload(first.basis.unit, device)
            return lambda states, _: -first.alpha * (states @ basis.T) @ basis
        if isinstance(first, Feature):
            sae, clamps = on_device(first.sae, device), [e.operator for e in edits if isinstance(e.operator, Feature)]
            features = upload(np.array([one.feature for one in clamps])[which], device)
            values = upload(np.array([one.value for one in clamps], np.float32)[which], device)
            return lambda states, own: sae.clamping_shift(states, features[own], values[own])
        if isinstance(first, Patch):
            patches = [edit.operator for edit in edits if isinstance(edit.operator, Patch)]
            each = zip((patches[at] for at in which.tolist()), positions.tolist(), part.tolist(), strict=True)
            rows = [patch.states[patch.rows[at]].reshape(self._parts, -1)[head] for patch, at, head in each]
            sources = upload(np.array(rows), device)
            return lambda _, own: sources[own]
        return None


class Read:
    """Hands a copy of the states at `places`, in that order, to `take`."""

    def __init__(self, places: Index, take: Callable[[torch.Tensor], None], device: torch.device) -> None:
        order = np.argsort(places)
        self._sorted, self._take = places[order], take
        self._places, self._ascending, self._back = upload(np.stack([places, self._sorted, np.argsort(order)]), device)
        self._parts: list[torch.Tensor] = []

    def apply(self, x: torch.Tensor, start: int) -> None:
        first, stop = self._sorted.searchsorted([start, start + len(x)]).tolist()
        if stop - first == len(self._sorted):
            self._take(x.index_select(0, self._places - start))
        elif first < stop:
            self._parts.append(x.index_select(0, self._ascending[first:stop] - start))
            if stop == len(self._sorted):
                states, self._parts = torch.cat(self._parts), []
                self._take(states.index_select(0, self._back))


@dataclass
class Visit:
    turns: list[Turn] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)

    def __call__(self, x: torch.Tensor, start: int = 0) -> None:
        """`x` is the site's rows from `start` on."""
        for turn in self.turns:
            turn.apply(x, start)
        for read in self.reads:
            read.apply(x, start)
