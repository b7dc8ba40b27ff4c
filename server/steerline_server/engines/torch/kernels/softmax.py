"""Turns float32 logits into logprobs and divergences, in PyTorch or on `softmax.c`."""

import torch

from steerline_server.engines.torch.kernels.library import Kernels
from steerline_server.engines.torch.readouts.sampling import top_tokens


class Softmax:
    def logprobs(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the logprobs, [rows, vocabulary], and each row's top token. It may overwrite the logits."""
        return logits.log_softmax(-1), top_tokens(logits)

    def divergences(self, logprobs: torch.Tensor, bases: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Returns `KL(p, q) = sum(p * (log p - log q))` for each pair, [pairs].

        `bases` and `rows`, each [pairs], are the rows of `logprobs` that hold log p and log q.
        """
        log_p = logprobs.index_select(0, bases)
        log_q = logprobs.index_select(0, rows)
        # Both are copies, and are overwritten, so that no third array of this size is needed.
        difference = log_q.neg_().add_(log_p)
        p = log_p.exp_()
        divergences: torch.Tensor = torch.linalg.vecdot(p, difference)
        return divergences


class CompiledSoftmax(Softmax):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def logprobs(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = logits.float().contiguous()  # they are logits until the C has run
        rows, vocabulary = logprobs.shape
        top = torch.empty(rows, dtype=torch.int64)
        self._kernels.log_softmax(logprobs.data_ptr(), top.data_ptr(), rows, vocabulary)
        return logprobs, top

    def divergences(self, logprobs: torch.Tensor, bases: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        logprobs = logprobs.float().contiguous()
        _, vocabulary = logprobs.shape
        bases, rows = torch.stack([bases, rows]).long()  # which makes each contiguous, and refuses unequal lengths
        divergences = torch.empty(len(rows), dtype=torch.float32)
        self._kernels.divergences(
            divergences.data_ptr(), logprobs.data_ptr(), bases.data_ptr(), rows.data_ptr(), len(rows), vocabulary
        )
        return divergences
