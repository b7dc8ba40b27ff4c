"""What a control vector or a checkpoint can do to a state `h`: the same affine map at every position.

`export` and `bake` turn steers into these. A site here has no choice of heads: an edit of one head is as wide as all
of them, and leaves the others as they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from steerline_data.sites import Site


@dataclass(frozen=True)
class Addition:
    """Gives `h + row`."""

    site: Site
    row: NDArray[np.float32]  # [width]


@dataclass(frozen=True)
class Projection:
    """Gives `h - alpha * (h @ basis.T) @ basis`."""

    site: Site
    basis: NDArray[np.float32]  # [rank, width], orthonormal
    alpha: float


@dataclass(frozen=True)
class Zeroing:
    """Sets `h[columns]` to zero."""

    site: Site
    columns: slice


FixedEdit = Addition | Projection | Zeroing


@dataclass(frozen=True)
class Baked:
    """What was done to a checkpoint."""

    config_changes: dict[str, bool]
    changed_tensors: list[str]
    new_tensors: list[str]
    differences: list[str]  # each way in which the weights do not do just what the edits say


class Baker(Protocol):
    """A checkpoint into whose copy edits can be written. The SDK uses it, and the server's package has it."""

    def check_outside(self, folder: Path) -> None:
        """Refuses a folder that lies among the checkpoint's own files."""

    def check(self, edits: Sequence[FixedEdit]) -> None:
        """Refuses edits that these weights cannot express."""

    def write(self, edits: Sequence[FixedEdit], folder: Path, progress: Callable[[int, int], None] | None) -> Baked:
        """Fills the empty folder. `progress` is told how many tensors are written, and how many there are."""
