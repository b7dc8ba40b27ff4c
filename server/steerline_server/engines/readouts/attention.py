"""The readout of the weights with which heads attend to an item's tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steerline_data.sites import Site
from steerline_server.engines.readouts.base import FLOAT32_BYTES, LongResult, Readout

_TABLE_ROW_BYTES = 56  # of a table's columns beside the weights


@dataclass(frozen=True)
class AttentionRows(Readout):
    """Gives `AttentionWeights`, for an item of one case."""

    layers: Sequence[int]
    heads: Sequence[int]  # query heads
    positions: Sequence[int]  # of the tokens that attend, ascending
    keys: Sequence[int] | None = None  # ascending. With these, each row is summed over them.

    def sites_read(self, layers: int) -> Sequence[Site]:
        return [Site(layer, "heads") for layer in self.layers]  # a row that gets there has attended

    @property
    def positions_read(self) -> Sequence[int]:
        return self.positions

    @property
    def row_width(self) -> int:
        """The numbers in each row of the result: its one sum, or as many weights as the last position has."""
        return self.positions[-1] + 1 if self.keys is None else 1

    @property
    def case_bytes(self) -> int:
        return FLOAT32_BYTES * len(self.positions) * len(self.layers) * len(self.heads) * self.row_width


@dataclass(frozen=True, slots=True)
class AttentionWeights(LongResult):
    """Its entries are its rows, by position, layer and head. One position of a long prompt may exceed a message."""

    # [positions, layers, heads, the readout's row_width], or for a run of its rows, [rows, row_width].
    # A weight on a token after the row's own is 0.
    values: NDArray[np.float32]

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    @property
    def message_bytes(self) -> int:
        return self.values.nbytes + _TABLE_ROW_BYTES * self.entry_count

    @property
    def entry_count(self) -> int:
        return math.prod(self.values.shape[:-1])

    def of_entries(self, run: slice) -> "AttentionWeights":
        rows = np.arange(*run.indices(self.entry_count))
        # Reshaping `values` to rows would copy all of it, since it lies in memory by layer.
        return AttentionWeights(self.values[np.unravel_index(rows, self.values.shape[:-1])])
