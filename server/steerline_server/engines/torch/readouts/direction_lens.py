"""Computes `DirectionLens`."""

from collections.abc import Sequence

import torch

from steerline_server.engines.readouts.direction_lens import DirectionLens, TopTokens
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.readouts.lens import lens_of_directions
from steerline_server.engines.torch.readouts.reader import ForwardPass, Reader, Wanted


class DirectionLensReader(Reader[DirectionLens]):
    def __init__(self, wanted: Sequence[Wanted[DirectionLens]], forward: ForwardPass) -> None:
        self._lenses = [asked.readout for asked in wanted]
        self._head = forward.head
        self._vocabulary = forward.model.vocabulary

    def results(self, final_states: torch.Tensor) -> list[TopTokens]:
        return [self._top_tokens(lens) for lens in self._lenses]

    def _top_tokens(self, lens: DirectionLens) -> TopTokens:
        directions = upload(lens.directions, self._head.device)
        columns = lens_of_directions(self._head, directions, lens.count, self._vocabulary)
        return TopTokens.from_columns(columns.cpu().numpy())
