"""From the model's tensors to an item's output. The shared and the plain path end alike."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from steerline_server.engines.base import Item, Read
from steerline_server.engines.choices import choice_tree
from steerline_server.engines.torch.copies import Download, upload
from steerline_server.engines.torch.plan import Index


def choice_tokens(items: Sequence[Item]) -> Index:
    """Every token of every choice, once and in ascending order."""
    return np.array(sorted({token for item in items for choice in item.choices for token in choice}), np.int64)


def exact_logits(head: torch.nn.Linear, states: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The logits of `tokens` in float32: in bfloat16, a logit near 20 is rounded to a multiple of 1/8."""
    bias = None if head.bias is None else head.bias[tokens].float()
    return torch.nn.functional.linear(states.float(), head.weight[tokens].float(), bias)


def choice_logprobs(item: Item, rows: Index, table: NDArray[np.float32], tokens: Index) -> NDArray[np.float64]:
    """Sums each choice's tokens. rows: [variants, choice-tree nodes], into table: [rows, tokens]."""
    choice, node, token = np.array(choice_tree(item.choices).picks).T
    picked = table[rows[:, node], tokens.searchsorted(token)].astype(np.float64)
    summed: NDArray[np.float64] = np.add.reduceat(picked, choice.searchsorted(np.arange(len(item.choices))), axis=1)
    return summed


class StateReader:
    """Gathers states layer by layer, pooled and projected on the device, for reads that differ only in positions."""

    def __init__(self, reads: Sequence[Read], hidden: int, device: torch.device) -> None:
        read = reads[0]
        self._pooled = read.pooled
        self._counts = [len(one.positions) for one in reads]
        self._directions = None if read.directions is None else upload(read.directions, device)
        width = hidden if read.directions is None else read.directions.shape[1]
        self._states = Download((len(read.layers), len(reads) if read.pooled else sum(self._counts), width), device)

    def put(self, slot: int, states: torch.Tensor) -> None:
        """Takes [each read's positions in turn, hidden] for their `slot`-th layer."""
        if self._pooled:
            states = torch.stack([part.mean(0) for part in states.float().split(self._counts)])
        if self._directions is not None:
            states = states.float() @ self._directions[slot].T
        self._states.put(slot, states)

    def results(self) -> list[NDArray[np.float32]]:
        """[positions, layers, width] for each read."""
        ends = np.arange(1, len(self._counts)) if self._pooled else np.cumsum(self._counts[:-1], dtype=int)
        return np.split(self._states.result().swapaxes(0, 1), ends)
