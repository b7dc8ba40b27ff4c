"""Computes `OwnTokens`."""

from collections.abc import Sequence

import numpy as np
import torch

from steerline_server.engines.items import Item
from steerline_server.engines.planner.indices import Places
from steerline_server.engines.readouts.own_tokens import OwnTokens, TokenLogprobs
from steerline_server.engines.torch.readouts.logprobs import NO_KL, Answers, Questions, answer_over_vocabulary
from steerline_server.engines.torch.readouts.reader import ForwardPass, Reader, Wanted


class OwnTokensReader(Reader[OwnTokens]):
    def __init__(self, wanted: Sequence[Wanted[OwnTokens]], forward: ForwardPass) -> None:
        self._head = forward.head
        self._wanted = wanted
        self._questions = [
            own_token_questions(asked.item, asked.readout, forward.keep_final(asked.rows[:, 0])) for asked in wanted
        ]

    def results(self, final_states: torch.Tensor) -> list[TokenLogprobs]:
        top = max(1, *(asked.readout.top for asked in self._wanted))  # `greedy` needs the likeliest token
        answers = answer_over_vocabulary(self._head, final_states, Questions.joined(self._questions), top)
        results = []
        start = 0
        for asked, questions in zip(self._wanted, self._questions, strict=True):
            stop = start + len(questions.state)
            results.append(own_token_result(asked.readout, questions, answers, slice(start, stop)))
            start = stop
        return results


def own_token_questions(item: Item, readout: OwnTokens, states: Places) -> Questions:
    """`states` is [cases, positions]: the final state that predicts each token."""
    cases = len(states)
    tokens = [item.tokens[position] for position in readout.positions]
    baselines = states[0] if readout.kl else np.full(len(tokens), NO_KL)
    return Questions(states.ravel(), np.tile(tokens, cases), np.tile(baselines, cases))


def own_token_result(readout: OwnTokens, questions: Questions, answers: Answers, span: slice) -> TokenLogprobs:
    """Copies the item's part of the batch's answers, so that the rest need not be kept for it."""
    cases = len(questions.token) // len(readout.positions)
    shape = (cases, len(readout.positions))
    top_shape = (*shape, readout.top)
    return TokenLogprobs(
        logprobs=answers.logprob[span].reshape(shape).astype(np.float64),
        kl=answers.kl[span].reshape(shape).astype(np.float64) if readout.kl else None,
        greedy=(answers.top_ids[span, 0] == questions.token).reshape(shape),
        top_ids=answers.top_ids[span, : readout.top].reshape(top_shape).copy(),
        top_logprobs=answers.top_logprobs[span, : readout.top].reshape(top_shape).astype(np.float64),
    )
