"""What a differentiable pass does on either path, and the steps that the two have in common."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from steerline_server.engines.base import Pause
from steerline_server.engines.readouts.reply_likelihood import SteeredText
from steerline_server.engines.torch.gradients.footprint import Footprint
from steerline_server.engines.torch.readouts.head import Head, rows_at_once


class PassResults(NamedTuple):
    """The fields of `Likelihood`, for several texts."""

    logprobs: torch.Tensor  # [texts]
    gradients: torch.Tensor | None  # [texts, layers, hidden]
    norms: torch.Tensor  # [texts, layers]
    work: float  # in passes of one token through all layers, forwards or backwards


class DifferentiablePass(Protocol):
    def footprint(self, texts: Sequence[SteeredText]) -> Footprint:
        """Estimates the memory that the texts take in one pass."""
        ...

    def run(
        self, texts: Sequence[SteeredText], vectors: torch.Tensor, with_gradients: bool, pause: Pause
    ) -> PassResults:
        """Runs texts that have the same layers, under `vectors`, [layers, hidden]. Call it with autograd off."""
        ...


class ReplyScores(NamedTuple):
    logprobs: torch.Tensor  # [texts]: the mean over each reply
    # The gradient of each state's own text's logprob, [states, hidden], divided by `unit`. So scaled, its largest entry
    # is 1, and it does not underflow on its way back through a model in float16.
    gradient: torch.Tensor
    unit: torch.Tensor  # one number


def score_replies(
    head: Head, texts: Sequence[SteeredText], states: torch.Tensor, with_gradient: bool, pause: Pause
) -> ReplyScores:
    """Takes the last block's output at each text's `predicting` positions in turn, [states, hidden].

    The head runs on a few states at a time, and straight back again, so that no logits are kept.
    """
    reply_tokens = [text.tokens[position] for text in texts for position in text.reply]
    targets = torch.tensor(reply_tokens, device=states.device)  # [states]
    logprobs = states.new_empty(len(states))
    gradient = torch.zeros_like(states)
    step = max(rows_at_once(head) // 2, 1)  # the logits' gradient takes as much room as they do
    for start in range(0, len(states), step):
        pause()
        rows = slice(start, start + step)
        with torch.set_grad_enabled(with_gradient):
            inputs = states[rows].detach().requires_grad_(with_gradient)
            nll = torch.nn.functional.cross_entropy(head.logits(inputs), targets[rows], reduction="none")
            if with_gradient:
                [gradient[rows]] = torch.autograd.grad(-nll.sum(), inputs)
        logprobs[rows] = -nll

    lengths = [len(text.reply) for text in texts]
    for of_text in gradient.split(lengths):
        of_text /= len(of_text)
    unit = gradient.abs().max().clamp_min(torch.finfo(gradient.dtype).tiny)
    means = torch.stack([of_text.mean() for of_text in logprobs.split(lengths)])
    return ReplyScores(means, gradient / unit, unit)


def typical_norm(text: SteeredText, steered_states: torch.Tensor) -> torch.Tensor:
    """Returns the median norm of the text's states at its `steered` positions, [positions, hidden].

    Position 0 is an attention sink, with about 100 times the others' norm, so it counts only if it is the only one.
    """
    if text.steered[0] == 0 and len(text.steered) > 1:
        steered_states = steered_states[1:]
    norms: torch.Tensor = steered_states.detach().float().norm(dim=1)
    return norms.median()
