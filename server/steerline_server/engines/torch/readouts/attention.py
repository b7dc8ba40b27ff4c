"""Computes `AttentionRows`. Any sum over keys is taken on the device, and only then copied to the host."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from steerline_data.errors import SteerlineError
from steerline_server.engines.readouts.attention import AttentionRows, AttentionWeights
from steerline_server.engines.torch.copies import Download, upload
from steerline_server.engines.torch.readouts.reader import ForwardPass, Reader, Wanted


class AttentionReader(Reader[AttentionRows]):
    def __init__(self, wanted: Sequence[Wanted[AttentionRows]], forward: ForwardPass) -> None:
        self._items = [_ItemWeights(asked, forward) for asked in wanted]

    def results(self, final_states: torch.Tensor) -> list[AttentionWeights]:
        return [item.result() for item in self._items]


class _ItemWeights:
    def __init__(self, wanted: Wanted[AttentionRows], forward: ForwardPass) -> None:
        readout = wanted.readout
        device = forward.head.device
        self._keys = None
        if readout.keys is not None:
            in_reach = readout.keys[: bisect_right(readout.keys, readout.positions[-1])]
            self._keys = upload(np.array(in_reach, np.int64), device)
        shape = (len(readout.layers), len(readout.positions), len(readout.heads), readout.row_width)
        self._values = Download(shape, device)
        self._queries_awaited = len(readout.layers) * len(readout.positions)

        reads_all_heads = list(readout.heads) == list(range(forward.model.heads))
        heads = None if reads_all_heads else upload(np.array(readout.heads), device)
        [rows] = wanted.rows  # of the one case, [layers, positions]
        for number, layer in enumerate(readout.layers):
            forward.read_attention(layer, rows[number], heads, partial(self._take, number))

    def result(self) -> AttentionWeights:
        if self._queries_awaited:  # a model's own code may attend in another way at this length than in its trial
            raise SteerlineError("the model attends to this prompt in a way whose weights cannot be read")
        return AttentionWeights(self._values.result().swapaxes(0, 1))

    def _take(self, layer_number: int, run: slice, weights: torch.Tensor) -> None:
        self._queries_awaited -= len(weights)
        if self._keys is not None:
            weights = weights.index_select(2, self._keys).sum(2, keepdim=True)
        self._values.put((layer_number, run), weights)
