"""An edit, and the lists of edits that steer a prompt."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data.positions import Positions
from steerline_data.sites import Site
from steerline_server.engines.edits.operators import Gate, Operator

_CUTS_KEPT = 4  # a list of cases remembers its parts, up to about so many times its own length


@dataclass(frozen=True, slots=True)
class Edit:
    """One steer at one site, which has at most one head."""

    site: Site
    positions: Positions
    operator: Operator
    gate: Gate | None = None
    keep_norm: bool = False
    steer: int = field(default=0, compare=False)  # which of the request's steers it comes from
    # All that decides what it does to a token that it covers. Rows and cached keys are shared on this alone.
    effect: Hashable = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        gate_key = None if self.gate is None else self.gate.key
        object.__setattr__(self, "effect", (self.site, self.operator.key, gate_key, self.keep_norm))


# One way of steering a prompt: edits in the order of their sites, and at one site in the order given.
Case = tuple[Edit, ...]


class OwnEdits(NamedTuple):
    """The edits of a list of cases, less those that a later case has from the first. Each array is [edits]."""

    case: NDArray[np.int64]
    positions: NDArray[np.int64]  # an entry of `CaseList.positions`
    fork_layer: NDArray[np.int64]


class CaseList(tuple[Case, ...]):
    """Items that have the same cases share one list, so that what follows from the cases is worked out once."""

    @cached_property
    def positions(self) -> tuple[Positions, ...]:
        """The distinct `positions` of its edits."""
        return tuple(dict.fromkeys(edit.positions for case in self for edit in case))

    @cached_property
    def own_edits(self) -> OwnEdits:
        first_case_ids = {id(edit) for edit in self[0]}
        entry_of = {positions: entry for entry, positions in enumerate(self.positions)}
        case_numbers = []
        edits = []
        for number, case in enumerate(self):
            for edit in case:
                if number == 0 or id(edit) not in first_case_ids:
                    case_numbers.append(number)
                    edits.append(edit)
        return OwnEdits(
            case=np.array(case_numbers, np.int64),
            positions=np.array([entry_of[edit.positions] for edit in edits], np.int64),
            fork_layer=np.array([edit.site.fork_layer for edit in edits], np.int64),
        )

    def part(self, run: slice, with_first: bool) -> "CaseList":
        """Returns a run of its cases, led by the first case if `with_first`.

        Items that ask for the same run get the same list, so that they go on sharing work.
        """
        key = (run.start, run.stop, with_first)
        if key not in self._parts:
            # A list lives as long as its job, in which prompts of other lengths keep cutting it in other ways.
            if sum(map(len, self._parts.values())) > _CUTS_KEPT * len(self):
                self._parts.clear()
            cases = self[run]
            if with_first:
                cases = (self[0], *cases)
            self._parts[key] = CaseList(cases)
        return self._parts[key]

    @cached_property
    def _parts(self) -> dict[Hashable, "CaseList"]:
        return {}
