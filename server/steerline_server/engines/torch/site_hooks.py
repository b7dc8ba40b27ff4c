"""What happens to the states at one site: edits in order, and then reads. The shared and the plain path do it alike.

A site's states may come in several chunks, in order, each a run of consecutive places. All indices are made beforehand,
so that a hook never waits for the device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from steerline_server.engines.planner.indices import Places
from steerline_server.engines.torch.batched_edits import BatchedEdits
from steerline_server.engines.torch.copies import upload


class StateRead:
    """Hands a copy of the states at `places`, in that order, to `take`, once all have come. There is at least one."""

    def __init__(self, places: Places, take: Callable[[torch.Tensor], None], device: torch.device) -> None:
        self._take = take
        order = np.argsort(places)
        self._ascending = places[order]
        to_asked_order = np.argsort(order)  # the inverse of that permutation
        indices = upload(np.stack([places, self._ascending, to_asked_order]), device)  # as one copy to the device
        self._places_on_device, self._ascending_on_device, self._to_asked_order = indices
        self._gathered: list[torch.Tensor] = []  # from the chunks so far, in ascending order of place

    def apply(self, chunk: torch.Tensor, start: int) -> None:
        """`chunk` is the site's states from the place `start` on."""
        first, stop = self._ascending.searchsorted([start, start + len(chunk)]).tolist()
        if stop - first == len(self._ascending):  # all are in this chunk
            self._take(chunk.index_select(0, self._places_on_device - start))
        elif first < stop:
            self._gathered.append(chunk.index_select(0, self._ascending_on_device[first:stop] - start))
            if stop == len(self._ascending):
                states = torch.cat(self._gathered)
                self._gathered = []
                self._take(states.index_select(0, self._to_asked_order))


@dataclass
class SiteHook:
    edits: list[BatchedEdits] = field(default_factory=list)
    reads: list[StateRead] = field(default_factory=list)

    def __call__(self, chunk: torch.Tensor, start: int = 0) -> None:
        """Changes `chunk` in place. It is [rows, the site's width]: the site's states from the place `start` on."""
        for edits in self.edits:
            edits.apply(chunk, start)
        for read in self.reads:
            read.apply(chunk, start)
