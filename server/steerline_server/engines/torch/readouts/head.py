"""A model's head, which turns the last block's output into logits. Each path has its own way to run it."""

from functools import partial
from typing import Protocol

import torch

from steerline_server.engines.torch.kernels.frozen import frozen_product
from steerline_server.engines.torch.kernels.half_weights import HalfWeight
from steerline_server.engines.torch.kernels.softmax import Softmax
from steerline_server.engines.torch.kernels.tensor_cores import has_tensor_cores, product_of_float32

_LOGITS_AT_ONCE = 1 << 24
_TIMES_AS_MANY_ON_A_GPU = 4  # with fewer rows, it spends its time on launches and on reading the head's weights
_WEIGHTS_AT_ONCE = 1 << 22


class VocabularyHead(Protocol):
    """The final norm, the unembedding, and any cap or scale after it."""

    device: torch.device
    logit_count: int
    softmax: Softmax

    def logits(self, h: torch.Tensor) -> torch.Tensor:
        """Returns [rows, logit_count]. Unless the head is quantised, they are not rounded to the model's dtype."""
        ...


class Head(VocabularyHead, Protocol):
    """A head that can also leave most of the vocabulary out."""

    def logits_of(self, h: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Returns the logits of some tokens alone, [rows, tokens]."""
        ...


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Says whether its `weight` is all that it multiplies by. A quantised layer's lacks its scales, or is packed."""
    if type(module) is not torch.nn.Linear:
        return False
    if isinstance(module.weight, HalfWeight):  # which a look at its values would widen
        return True
    other_tensors = module.state_dict().keys() - {"weight", "bias"}
    if other_tensors:
        return False
    weight = module.weight.data
    return type(weight) is torch.Tensor and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)


def float32_logits(head: torch.nn.Linear, states: torch.Tensor, tokens: torch.Tensor | slice) -> torch.Tensor:
    """Returns the logits of `tokens`, from a head that passes `is_plain_linear`.

    In bfloat16, a logit near 20 would be rounded to a multiple of 1/8, and GPT-2's, near -100, to one of 1/2.
    """
    bias = None if head.bias is None else head.bias[tokens].float()
    return torch.nn.functional.linear(states.float(), head.weight[tokens].float(), bias)


def all_float32_logits(head: torch.nn.Linear, states: torch.Tensor) -> torch.Tensor:
    """Returns what `float32_logits` would for every token, without a second copy of the weights."""
    if states.requires_grad:  # autograd would keep all the widened weights
        return frozen_product(states, partial(all_float32_logits, head), partial(_gradient_of_states, head))
    if has_tensor_cores(head.weight):
        return product_of_float32(states, head)
    logits = torch.empty(*states.shape[:-1], head.out_features, device=states.device)
    for tokens in _token_runs(head):
        logits[..., tokens] = float32_logits(head, states, tokens)
    return logits


def _gradient_of_states(head: torch.nn.Linear, gradient: torch.Tensor) -> torch.Tensor:
    """Takes the logits' gradient, [..., logits], and returns that of the head's input, [..., hidden]."""
    total = gradient.new_zeros(*gradient.shape[:-1], head.in_features)
    for tokens in _token_runs(head):
        total += gradient[..., tokens] @ head.weight[tokens].float()
    return total


def _token_runs(head: torch.nn.Linear) -> list[slice]:
    """Cuts the vocabulary into the runs whose weights are widened together."""
    step = max(_WEIGHTS_AT_ONCE // head.in_features, 1)
    return [slice(start, start + step) for start in range(0, head.out_features, step)]


def rows_at_once(head: VocabularyHead) -> int:
    """Says how many rows' logits may be in memory together."""
    if head.device.type == "cuda":
        return _TIMES_AS_MANY_ON_A_GPU * _LOGITS_AT_ONCE // head.logit_count
    return _LOGITS_AT_ONCE // head.logit_count


def top_columns(scores: torch.Tensor, count: int, vocabulary: int) -> torch.Tensor:
    """Turns [rows, logits] into [rows, 2 * count]: each row's highest scores, and then their tokens' ids as floats."""
    top = scores[:, :vocabulary].topk(count)  # a head may be padded beyond the vocabulary
    return torch.cat([top.values, top.indices.float()], 1)
