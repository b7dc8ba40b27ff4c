"""From a site's states on the device to an item's output."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray

from steerline_server.engines.base import ModelInfo
from steerline_server.engines.items import States
from steerline_server.engines.torch.copies import Download, upload
from steerline_server.engines.torch.readouts.head import Head, lens
from steerline_server.engines.torch.sae_encoder import on_device


class StateReader:
    """Gathers states site by site, reduced on the device, for readouts that differ only in positions."""

    def __init__(self, readouts: Sequence[States], model: ModelInfo, head: Head) -> None:
        first, device = readouts[0], head.device
        self._wanted, self._model, self._head = first, model, head
        self._counts = [len(one.positions) for one in readouts]
        self._directions = None if first.directions is None else upload(first.directions, device)
        self._heads = upload(np.array(first.sites[0].heads), device) if first.sites[0].heads else None
        self._encoder = on_device(first.sae, device) if first.sae else None
        rows = len(readouts) if first.pooled else sum(self._counts)
        self._states = Download((len(first.sites), rows, model.state_width(first)), device)

    def put(self, slot: int, states: torch.Tensor) -> None:
        """Takes [each readout's positions in turn, the site's width] for their `slot`-th site."""
        if self._heads is not None:
            states = states.unflatten(1, (self._model.heads, -1)).index_select(1, self._heads).flatten(1)
        if self._wanted.pooled:
            states = torch.stack([self._total(part) / len(part) for part in states.split(self._counts)])
        elif self._encoder:
            states = self._encoder.read(states)
        if self._directions is not None:
            states = states.float() @ self._directions[slot].T
        if self._wanted.lens:
            states = lens(self._head, states, self._wanted.lens, self._model.vocabulary)
        self._states.put(slot, states)

    def results(self) -> list[NDArray[np.float32]]:
        """[positions, sites, width] for each readout."""
        ends = np.arange(1, len(self._counts)) if self._wanted.pooled else np.cumsum(self._counts[:-1], dtype=int)
        return np.split(self._states.result().swapaxes(0, 1), ends)

    def _total(self, states: torch.Tensor) -> torch.Tensor:
        if not self._encoder:
            return states.float().sum(0)
        sums = (self._encoder.read(part).sum(0) for part in states.split(self._encoder.rows_at_once))
        return reduce(torch.Tensor.add_, sums)
