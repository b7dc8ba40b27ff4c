"""How much of an effect is rounding, in half precision.

There, a change to a state, however small, changes how every later product rounds. So a case differs from its baseline
by its true effect, and by the difference of two unrelated roundings. A push that is too small to matter has the second
part alone: whatever it changes is a sample of the noise in the cases that start where it does.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data.positions import Positions
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits import in_order
from steerline_server.engines.items import Case, Edit, Output
from steerline_server.engines.operators import Direction, RankOne

# As a share of the state's norm: 1/32 of the dtype's step. That is enough to change a few roundings, and they the rest.
# A quantised model may round its products' inputs about as coarsely as bfloat16 does.
_PUSH, _FLOAT16_PUSH = 2.0**-12, 2.0**-15
_BANDS = 8  # of layers. Noise falls slowly with depth, so the cases that start in one band share a push.


class Noise(NamedTuple):
    """For each of some cases, what its push did."""

    logprobs: NDArray[np.float64]  # [cases, choices or tokens]: the change from the baseline's
    kl: NDArray[np.float64] | None  # [cases, 1 or tokens]

    def of_cases(self, run: slice | Sequence[int]) -> "Noise":
        return Noise(self.logprobs[run], None if self.kl is None else self.kl[run])


@dataclass(frozen=True)
class Pushes:
    """The pushes for a list of cases whose first is the baseline. They run after the baseline, before the others."""

    cases: list[Case]
    # For each of the list's cases, the place of its push among those that run; 0 if it has no edit of its own.
    place_of: NDArray[np.int64]

    def among(self, cases: Sequence[Case]) -> list[Case]:
        """The cases as they are run."""
        return [cases[0], *self.cases, *cases[1:]]

    def noise(self, leading: Output, run: slice) -> Noise:
        """For a run of the list's cases, from the output of the baseline and the pushes."""
        assert leading.logprobs is not None
        places = self.place_of[run]
        kl = None if leading.kl is None else leading.kl[places]
        return Noise(leading.logprobs[places] - leading.logprobs[0], kl)


def pushes_for(model: ModelInfo, cases: Sequence[Case]) -> Pushes | None:
    """None for an unquantised model in float32, whose rounding is below any effect of interest."""
    if model.dtype == "float32":
        return None
    baseline = cases[0]
    background = {id(edit) for edit in baseline}
    groups: list[Hashable | None] = []  # for each case
    earliest: dict[Hashable, list[Edit]] = {}  # for each group, the own edits of the case that starts first
    for case in cases:
        own = [edit for edit in case if id(edit) not in background]
        if not own:
            groups.append(None)
            continue
        group = own[0].site.layer * _BANDS // model.layers, frozenset(edit.positions for edit in own)
        groups.append(group)
        if group not in earliest or own[0].site.order < earliest[group][0].site.order:
            earliest[group] = own
    place = {group: at for at, group in enumerate(earliest, 1)}
    return Pushes(
        cases=[in_order([*baseline, *_pushes_like(edits, model)]) for edits in earliest.values()],
        place_of=np.array([place.get(group, 0) for group in groups]),
    )


def _pushes_like(edits: Sequence[Edit], model: ModelInfo) -> list[Edit]:
    """One wherever these edits first reach some positions."""
    pushes: dict[Positions, Edit] = {}
    for edit in edits:
        if edit.positions not in pushes:
            site = edit.site.whole
            operator = RankOne(
                _direction(model.width(site)), per_norm=_FLOAT16_PUSH if model.dtype == "float16" else _PUSH
            )
            pushes[edit.positions] = Edit(site, edit.positions, operator)
    return list(pushes.values())


@cache
def _direction(width: int) -> Direction:
    row = np.random.default_rng(0).normal(size=width)
    return Direction(("push", width), (row / np.linalg.norm(row)).astype(np.float32))
