"""Computes `DirectionLens`."""

import math
from collections.abc import Sequence

import torch

from steerline_server.engines.readouts.direction_lens import DirectionLens, TopTokens
from steerline_server.engines.torch.allocator import in_parts
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.readouts.head import rows_at_once, top_columns
from steerline_server.engines.torch.readouts.reader import ForwardPass, Reader, Wanted


class DirectionLensReader(Reader[DirectionLens]):
    def __init__(self, wanted: Sequence[Wanted[DirectionLens]], forward: ForwardPass) -> None:
        self._lenses = [asked.readout for asked in wanted]
        self._head = forward.head
        self._vocabulary = forward.model.vocabulary

    def results(self, final_states: torch.Tensor) -> list[TopTokens]:
        return [self._top_tokens(lens) for lens in self._lenses]

    def _top_tokens(self, lens: DirectionLens) -> TopTokens:
        """A token's score is half the difference of its logits for a direction and its opposite, so biases cancel."""
        head = self._head

        def top_of(states: torch.Tensor) -> torch.Tensor:
            scores = (head.logits(states) - head.logits(-states)) / 2
            return top_columns(scores, lens.count, self._vocabulary)

        hidden = lens.directions.shape[1]
        states = upload(lens.directions, head.device) * math.sqrt(hidden)  # with entries of about 1, as after a norm
        columns = in_parts(top_of, rows_at_once(head), states)
        return TopTokens.from_columns(columns.cpu().numpy())
