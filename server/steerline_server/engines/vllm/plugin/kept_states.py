"""The states that pass between the hooks and the rest of the worker in one step: those read, and those patched in."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from steerline_data.sites import Site
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.vllm.plugin.step_table import Entries, Integers, SiteColumns

_FIRST_PLACE = 1  # place 0 takes all the states that nobody wants


class WantedStates(NamedTuple):
    """The state of each of these rows of the step, at each of these sites."""

    rows: Integers
    sites: Sequence[Site]


class KeptStates:
    """Each wanted state has a *place* for the step. Its hook takes any patch from there, and leaves the state."""

    def __init__(
        self, columns: Mapping[Site, SiteColumns], places: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.columns = columns
        self._column_count = max(site.stop for site in columns.values())
        rows = _FIRST_PLACE + places
        most_effects = max(site.stop - site.kept - 1 for site in columns.values())
        most_heads = max(1, *(site.heads for site in columns.values()))
        # A site that is narrower than the widest has the start of each row, and its hook leaves zeros after that.
        self.states = torch.empty(rows, width, dtype=dtype, device=device)
        self.is_patched = torch.zeros(rows, most_heads, dtype=torch.bool, device=device)  # for each head, or the whole
        self.acted = torch.zeros(rows, most_effects, dtype=torch.bool, device=device)  # whether each gate was open
        self._cells = np.zeros(0, np.int64)  # of the step's table, for each place in turn; ascending

    def assign(self, wanted: Sequence[WantedStates]) -> Entries:
        """Gives a place to each state that is wanted in this step. Returns the entries that tell the hooks."""
        cells = [self._cells_of(states).ravel() for states in wanted]
        self._cells = np.unique(np.concatenate([np.zeros(0, np.int64), *cells]))
        if _FIRST_PLACE + len(self._cells) > len(self.states):
            raise RuntimeError(f"a step wants {len(self._cells)} states, for which our scheduler has left no room")
        rows, columns = np.divmod(self._cells, self._column_count)
        return Entries(rows, columns, values=_FIRST_PLACE + np.arange(len(self._cells)))

    def places(self, wanted: WantedStates) -> Integers:
        """Returns [rows, sites]."""
        return _FIRST_PLACE + self._cells.searchsorted(self._cells_of(wanted))

    def index(self, places: Integers) -> torch.Tensor:
        """Returns them on the device. An array as an index would be a blocking copy, which waits for the model."""
        return upload(np.ascontiguousarray(places), self.states.device)

    def _cells_of(self, wanted: WantedStates) -> Integers:
        """Numbers the cells of the step's table row by row, and returns those of the states: [rows, sites]."""
        columns = np.array([self.columns[site.whole].kept for site in wanted.sites], np.int64)
        return wanted.rows[:, None] * self._column_count + columns
