"""The readout of hidden states, as they are or through a view that the device computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from steerline_data.sae import Sae
from steerline_data.sites import Site
from steerline_server.engines.readouts import sae_reading
from steerline_server.engines.readouts.base import FLOAT32_BYTES, LongResult, Readout

_TABLE_ROW_BYTES = 48  # of a table's columns beside the values


@dataclass(frozen=True)
class Activations:
    """Each state as it is."""

    width: int  # of the site, or of its chosen heads. At a layer where that is narrower, zeros follow the state.


@dataclass(frozen=True, eq=False)
class Projections:
    """Each state's dot product with some directions."""

    directions: NDArray[np.float32]  # [sites, directions, the site's width]

    @property
    def width(self) -> int:
        return int(self.directions.shape[1])


@dataclass(frozen=True)
class StateLens:
    """The likeliest tokens, were each state the last block's output: first their logprobs, and then their ids."""

    count: int

    @property
    def width(self) -> int:
        return 2 * self.count


@dataclass(frozen=True)
class Features:
    """What an SAE reads from each state, laid out as a `SaeReading`."""

    sae: Sae

    @property
    def width(self) -> int:
        return self.sae.features + sae_reading.DISTANCES


View = Activations | Projections | StateLens | Features  # each turns a state into `width` floats


@dataclass(frozen=True)
class States(Readout):
    """Gives `StateValues`, from the states after their site's edits."""

    gives_states: ClassVar[bool] = True

    sites: tuple[Site, ...]  # of one component
    positions: Sequence[int]  # ascending
    view: View
    pooled: bool = False  # whether to give one mean for all positions

    def sites_read(self, layers: int) -> Sequence[Site]:
        return self.sites

    @property
    def positions_read(self) -> Sequence[int]:
        return self.positions

    @property
    def position_bytes(self) -> int:
        return FLOAT32_BYTES * len(self.sites) * self.view.width

    @property
    def case_bytes(self) -> int:
        if self.pooled:
            return self.position_bytes
        return self.position_bytes * len(self.positions)


@dataclass(frozen=True, slots=True)
class StateValues(LongResult):
    """Its entries are its positions."""

    values: NDArray[np.float32]  # [positions (1 when pooled), sites, the view's width]
    view: View

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    @property
    def message_bytes(self) -> int:
        positions, sites, width = self.values.shape
        table_rows = positions * sites
        if isinstance(self.view, Projections):  # each projection has a row of the table
            table_rows *= width
        return int(self.values.nbytes + _TABLE_ROW_BYTES * table_rows)

    @property
    def entry_count(self) -> int:
        return len(self.values)

    def of_entries(self, run: slice) -> "StateValues":
        return StateValues(self.values[run].copy(), self.view)
