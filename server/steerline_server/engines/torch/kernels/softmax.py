"""Turns float32 logits into logprobs, divergences and the weights of a draw, in PyTorch or on the C kernels."""

from collections.abc import Sequence

import numpy as np
import torch

from steerline_server.engines.torch.kernels.library import Kernels
from steerline_server.engines.torch.kernels.truncation import Truncation, truncated_weights


def top_tokens(logits: torch.Tensor) -> torch.Tensor:
    """Returns each row's likeliest token, or one whose logit is NaN."""
    if logits.device.type == "cpu":  # there, NumPy's argmax is vectorised and PyTorch's is not
        return torch.from_numpy(logits.numpy().argmax(-1))
    return logits.argmax(-1)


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

    def weights(self, logits: torch.Tensor, settings: Sequence[Truncation], width: int) -> torch.Tensor:
        """Returns what `truncated_weights` does, with zeros after it up to [rows, width]."""
        padding = width - logits.shape[1]
        return torch.nn.functional.pad(truncated_weights(logits, settings), (0, padding))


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

    def weights(self, logits: torch.Tensor, settings: Sequence[Truncation], width: int) -> torch.Tensor:
        logits = logits.float().contiguous()
        rows, vocabulary = logits.shape
        assert len(settings) == rows and width >= vocabulary
        table = torch.from_numpy(np.array(settings, np.float64))
        weights = torch.empty(rows, width, dtype=torch.float32)
        self._kernels.truncated_weights(
            weights.data_ptr(), logits.data_ptr(), table.data_ptr(), rows, vocabulary, width
        )
        return weights
