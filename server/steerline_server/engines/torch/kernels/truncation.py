"""The weights with which a generation's next token is drawn, in PyTorch. `truncation.c` gives the same on a CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from steerline_server.engines.torch.copies import upload


class Truncation(NamedTuple):
    """One row's settings. They apply in this order, as in vLLM. Tokens that are equally likely stay or go together."""

    temperature: float  # over 0
    min_p: float
    top_k: int  # 0 is off
    top_p: float


def truncated_weights(logits: torch.Tensor, settings: Sequence[Truncation]) -> torch.Tensor:
    """Returns `e^((logit - the row's largest) / temperature)`, or 0 for a token that is cut. Both are [rows, tokens].

    Nothing is read back from the device.
    """
    vocabulary = logits.shape[1]
    table = upload(np.array(settings, np.float32), logits.device)
    temperature, min_p, top_k, top_p = table.split(1, 1)  # each [rows, 1]
    largest = logits.amax(1, keepdim=True)

    def weights_of(logits: torch.Tensor) -> torch.Tensor:
        weights: torch.Tensor = ((logits - largest) / temperature).exp_()
        return weights.masked_fill_(weights < min_p, 0)

    if not any(row.top_k or row.top_p < 1 for row in settings):
        return weights_of(logits)

    descending = _sorted_descending(logits)
    counts = torch.where(top_k > 0, top_k.clamp_max(vocabulary), vocabulary).long()
    least_of_top_k = descending.gather(1, counts - 1)
    sorted_weights = weights_of(descending).masked_fill_(descending < least_of_top_k, 0)

    # The nucleus ends with the first token that brings the mass up to top_p.
    mass = sorted_weights.cumsum(1)
    last_of_nucleus = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    least_of_nucleus = descending.gather(1, last_of_nucleus)
    least_kept = torch.where(top_p < 1, least_of_nucleus, least_of_top_k)
    return weights_of(logits).masked_fill_(logits < least_kept, 0)


def _sorted_descending(logits: torch.Tensor) -> torch.Tensor:
    if logits.device.type == "cpu":  # there, NumPy's sort is vectorised and PyTorch's is not
        return torch.from_numpy(np.sort(logits.numpy())).flip(1)
    return logits.sort(descending=True).values
