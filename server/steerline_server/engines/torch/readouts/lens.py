"""The logit lens. Each function returns [rows, 2 * count]: the highest scores, and then their tokens' ids as floats."""

import math

import torch

from steerline_server.engines.torch.allocator import in_parts
from steerline_server.engines.torch.readouts.head import VocabularyHead, rows_at_once, top_columns


def lens_of_states(head: VocabularyHead, states: torch.Tensor, count: int, vocabulary: int) -> torch.Tensor:
    """A token's score is its logprob, were the state the last block's output."""

    def top_of(part: torch.Tensor) -> torch.Tensor:
        return top_columns(head.logits(part).log_softmax(-1), count, vocabulary)

    return in_parts(top_of, rows_at_once(head), states)


def lens_of_directions(head: VocabularyHead, directions: torch.Tensor, count: int, vocabulary: int) -> torch.Tensor:
    """A token's score is half the difference of its logits for a direction and its opposite, so biases cancel."""

    def top_of(part: torch.Tensor) -> torch.Tensor:
        scores = (head.logits(part) - head.logits(-part)) / 2
        return top_columns(scores, count, vocabulary)

    hidden = directions.shape[1]
    states = directions * math.sqrt(hidden)  # with entries of about 1, as after a norm
    return in_parts(top_of, rows_at_once(head), states)
