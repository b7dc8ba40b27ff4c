"""What an edit can do to a state. arithmetic.py has the arithmetic."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from steerline_data.sae import Sae


@dataclass(frozen=True, slots=True)
class Direction:
    """A unit vector or, for a subspace, orthonormal rows."""

    key: Hashable  # stands for its content: directions with equal keys are equal
    unit: NDArray[np.float32] = field(compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class RankOne:
    """Gives `h + (constant + per_norm*norm(h) + per_projection*(h.u))*u`, where `u` is the direction.

    With `erase`, the leading `h` is left out.
    """

    direction: Direction | None
    constant: float = 0.0
    per_norm: float = 0.0
    per_projection: float = 0.0
    erase: bool = False

    @property
    def key(self) -> Hashable:
        direction_key = None if self.direction is None else self.direction.key
        return direction_key, self.constant, self.per_norm, self.per_projection, self.erase


@dataclass(frozen=True, slots=True)
class Subspace:
    """Takes away `alpha` times the state's projection on it."""

    basis: Direction
    alpha: float

    @property
    def key(self) -> Hashable:
        return "subspace", self.basis.key, self.alpha


@dataclass(frozen=True, slots=True)
class Feature:
    """Sets an SAE's feature to `value`, and keeps the SAE's error."""

    sae: Sae
    feature: int
    value: float

    @property
    def key(self) -> Hashable:
        return "feature", self.sae.content, self.feature, self.value


@dataclass(frozen=True, slots=True, eq=False)
class Patch:
    """Replaces the state at position `p` with `states[state_of_position[p]]`, or one head with its part of it."""

    states: NDArray[np.float32]
    state_of_position: NDArray[np.int64]
    key: Hashable = field(default_factory=object)  # so that no two patches count as the same effect


Operator = RankOne | Subspace | Feature | Patch


@dataclass(frozen=True, slots=True)
class Gate:
    """Lets an edit act on a token only where `sign*(h.direction) > sign*threshold`."""

    direction: Direction
    sign: float
    threshold: float

    @property
    def key(self) -> Hashable:
        return self.direction.key, self.sign, self.threshold
