"""An edit, and the lists of them that steer a prompt."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from steerline_data.positions import Positions
from steerline_data.sites import Site
from steerline_server.engines.edits.operators import Gate, Operator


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
        effect = self.site, self.operator.key, self.gate and self.gate.key, self.keep_norm
        object.__setattr__(self, "effect", effect)


# One way of steering a prompt: edits in the order of their sites, and at one site in the order given.
Case = tuple[Edit, ...]


class CaseList(tuple[Case, ...]):
    """Items that have the same cases share one, so that what follows from them is worked out once."""

    @cached_property
    def positions(self) -> tuple[Positions, ...]:
        """Each that an edit has, once."""
        return tuple(dict.fromkeys(edit.positions for case in self for edit in case))

    @cached_property
    def own_edits(self) -> NDArray[np.int64]:
        """The case, entry in `positions` and fork layer of each edit. Those of the first case count only for it."""
        background, entry = {id(edit) for edit in self[0]}, {one: at for at, one in enumerate(self.positions)}
        own = ((at, edit) for at, case in enumerate(self) for edit in case if not at or id(edit) not in background)
        table = [(at, entry[edit.positions], edit.site.fork_layer) for at, edit in own]
        return np.array(table, np.int64).reshape(-1, 3).T

    def part(self, run: slice, with_first: bool) -> "CaseList":
        if (key := (run.start, run.stop, with_first)) not in self._parts:
            self._parts[key] = CaseList((*self[:with_first], *self[run]))
        return self._parts[key]

    @cached_property
    def _parts(self) -> dict[Hashable, "CaseList"]:
        return {}
