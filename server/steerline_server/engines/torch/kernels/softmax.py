"""From float32 logits [rows, vocabulary] to logprobs and divergences, in PyTorch or on `softmax.c`."""

import torch

from steerline_server.engines.torch.kernels.library import Kernels
from steerline_server.engines.torch.readouts.sampling import top_tokens


class Softmax:
    def logprobs(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """With each row's top token. It may overwrite the logits."""
        return logits.log_softmax(-1), top_tokens(logits)

    def divergences(self, logprobs: torch.Tensor, bases: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """KL(base, row) for each pair of places in `logprobs`."""
        base = logprobs.index_select(0, bases)
        difference = logprobs.index_select(0, rows).neg_().add_(base)
        kls: torch.Tensor = torch.linalg.vecdot(base.exp_(), difference)
        return kls


class CompiledSoftmax(Softmax):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def logprobs(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits, top = logits.float().contiguous(), torch.empty(len(logits), dtype=torch.int64)
        self._kernels.log_softmax(logits.data_ptr(), top.data_ptr(), *logits.shape)
        return logits, top

    def divergences(self, logprobs: torch.Tensor, bases: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        kls, pairs = torch.empty(len(rows), dtype=torch.float32), torch.stack([bases, rows]).long()
        given = kls, logprobs.float().contiguous(), *pairs
        self._kernels.divergences(*(one.data_ptr() for one in given), len(rows), logprobs.shape[1])
        return kls
