"""How much of an effect is rounding, in half precision.

There, a change to a state, however small, changes how every later product rounds. So a case differs from its baseline
by its true effect, and by the difference of two unrelated roundings. A push that is too small to matter has the second
part alone: whatever it changes is a sample of the noise in the cases that start where it does.

Prompts that start alike are rounded alike, so more prompts do not make up for one sample. Each case has a few pushes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data.positions import Positions, parse_positions
from steerline_data.schemas import PUSH_EFFECTS, PUSHES
from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.edit import Case, Edit
from steerline_server.engines.edits.from_steers import in_order
from steerline_server.engines.edits.operators import Direction, RankOne
from steerline_server.engines.readouts.logprobs import Logprobs

# As a share of the state's norm: 1/32 of the dtype's step. That is enough to change a few roundings, and they the rest.
# A quantised model may round its products' inputs about as coarsely as bfloat16 does.
_PUSH = 2.0**-12
_FLOAT16_PUSH = 2.0**-15
# A push changes only a few roundings at first, so it starts at least this far from the end, even for a later case.
_LAYERS_TO_SPREAD = 2
_BANDS = 4  # of layers. Noise falls slowly with depth, so the cases that start in one band share their pushes.


class _Group(NamedTuple):
    """What the cases that share pushes have in common."""

    band: int  # of the layer of their first edit
    positions: frozenset[Positions]


class Noise(NamedTuple):
    """For each of some cases, what its pushes did."""

    logprobs: NDArray[np.float64]  # [cases, pushes, choices or tokens]: the change from the baseline's
    kl: NDArray[np.float64] | None  # [cases, 1 or tokens]: the mean over the pushes

    def of_cases(self, run: slice) -> "Noise":
        return Noise(self.logprobs[run], None if self.kl is None else self.kl[run])


@dataclass(frozen=True)
class Pushes:
    """The pushes for a list of cases whose first is the baseline. They run after the baseline, before the others."""

    cases: list[Case]
    # [the list's cases, pushes]: their places among the cases that run. 0, the baseline, for a case with no own edit.
    place_of: NDArray[np.int64]

    def among(self, cases: Sequence[Case]) -> list[Case]:
        """Returns the cases as they are run."""
        return [cases[0], *self.cases, *cases[1:]]

    def noise(self, leading: Logprobs, run: slice) -> Noise:
        """Returns the noise of a run of the list's cases, from the logprobs of the baseline and the pushes."""
        places = self.place_of[run]
        kl = None if leading.kl is None else leading.kl[places].mean(axis=1)
        return Noise(leading.logprobs[places] - leading.logprobs[0], kl)


def pushes_for(model: ModelInfo, cases: Sequence[Case]) -> Pushes | None:
    """Returns None for an unquantised model in float32, whose rounding is below any effect of interest."""
    if model.dtype == "float32":
        return None
    baseline = cases[0]
    background = {id(edit) for edit in baseline}
    groups: list[_Group | None] = []  # for each case
    earliest: dict[_Group, list[Edit]] = {}  # for each group, the own edits of the case that starts first
    for case in cases:
        edits = [edit for edit in case if id(edit) not in background]
        if not edits:
            groups.append(None)
            continue
        first_site = edits[0].site
        group = _Group(first_site.layer * _BANDS // model.layers, frozenset(edit.positions for edit in edits))
        groups.append(group)
        if group not in earliest or first_site.order < earliest[group][0].site.order:
            earliest[group] = edits
    pushed: list[Case] = []
    places: dict[_Group | None, list[int]] = {None: [0] * PUSHES}
    for group, edits in earliest.items():
        places[group] = []
        for seed in range(PUSHES):
            pushed.append(in_order([*baseline, *_pushes_like(edits, model, seed)]))
            places[group].append(len(pushed))
    return Pushes(pushed, place_of=np.array([places[group] for group in groups]))


def from_the_start(baseline: Case) -> Case:
    """Returns what stands, for `pushes_for`, for a case with other tokens: it is rounded otherwise from layer 0 on."""
    return in_order([*baseline, Edit(Site(0), parse_positions("all"), RankOne(None))])


def push_effects_column(effects: NDArray[np.float64]) -> pa.Array:
    """Returns a column of lists, from [rows, pushes]."""
    return pa.FixedSizeListArray.from_arrays(effects.ravel(), PUSHES).cast(PUSH_EFFECTS.type)


def _pushes_like(edits: Sequence[Edit], model: ModelInfo, seed: int) -> list[Edit]:
    """Returns a push in a random direction for each of the edits' `positions`, where an edit first reaches those."""
    latest = Site(max(model.layers - 1 - _LAYERS_TO_SPREAD, 0))  # its output, a site that every engine has
    size = _FLOAT16_PUSH if model.dtype == "float16" else _PUSH
    pushes: dict[Positions, Edit] = {}
    for edit in edits:
        if edit.positions not in pushes:
            site = min(edit.site.whole, latest, key=lambda candidate: candidate.order)
            operator = RankOne(_direction(model.width(site), seed), per_norm=size)
            pushes[edit.positions] = Edit(site, edit.positions, operator)
    return list(pushes.values())


@cache
def _direction(width: int, seed: int) -> Direction:
    vector = np.random.default_rng(seed).normal(size=width)
    return Direction(("push", width, seed), (vector / np.linalg.norm(vector)).astype(np.float32))
