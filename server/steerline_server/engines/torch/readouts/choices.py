"""Computes `Choices`: a choice's logprob is the sum of its tokens' logprobs."""

from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray

from steerline_server.engines.planner.indices import Places, int_array
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.readouts.logprobs import (
    NO_KL,
    Answers,
    Questions,
    answer_over_vocabulary,
)
from steerline_server.engines.torch.readouts.reader import ForwardPass, Reader, Wanted


class ChoicesReader(Reader[Choices]):
    def __init__(self, wanted: Sequence[Wanted[Choices]], forward: ForwardPass) -> None:
        self._head = forward.head
        self._prompts = [_ScoredPrompt(asked.readout, forward.keep_final(asked.rows[:, 0])) for asked in wanted]

    def results(self, final_states: torch.Tensor) -> list[ChoiceLogprobs]:
        normalised = [prompt for prompt in self._prompts if prompt.normalised_cases]
        if normalised:
            self._take_logprobs(normalised, final_states)
        unnormalised = [prompt for prompt in self._prompts if prompt.normalised_cases < len(prompt.states)]
        if unnormalised:
            self._take_logits(unnormalised, final_states)
        return [prompt.result() for prompt in self._prompts]

    def _take_logprobs(self, prompts: list["_ScoredPrompt"], final_states: torch.Tensor) -> None:
        questions = [prompt.questions() for prompt in prompts]
        answers = answer_over_vocabulary(self._head, final_states, Questions.joined(questions), top=1)
        start = 0
        for prompt, prompt_questions in zip(prompts, questions, strict=True):
            stop = start + len(prompt_questions.state)
            prompt.take_answers(answers, slice(start, stop))
            start = stop

    def _take_logits(self, prompts: list["_ScoredPrompt"], final_states: torch.Tensor) -> None:
        """Computes the logits of the choices alone. Each is one token, so all of a case's follow the same state."""
        states = [prompt.states[prompt.normalised_cases :, 0] for prompt in prompts]
        distinct_states, row_of_state = np.unique(np.concatenate(states), return_inverse=True)
        tokens = np.unique(np.concatenate([prompt.tokens for prompt in prompts]))
        device = self._head.device
        logits = self._head.logits_of(final_states[upload(distinct_states, device)], upload(tokens, device))
        table = logits.cpu().numpy()  # [distinct states, tokens]
        start = 0
        for prompt, prompt_states in zip(prompts, states, strict=True):
            stop = start + len(prompt_states)
            columns = tokens.searchsorted(prompt.tokens)
            prompt.take_logits(table[row_of_state[start:stop, None], columns])
            start = stop


class _ScoredPrompt:
    """One item's choices. Its arrays are [cases, the tokens of each choice in turn]."""

    def __init__(self, choices: Choices, states: Places) -> None:
        self._choices = choices
        self.states = states  # the final state that predicts each token
        self.tokens = int_array(list(chain.from_iterable(choices.tokens)))  # one row, the same under every case
        self.normalised_cases = _normalised_cases(choices, len(states))
        self._token_logprobs = np.empty(states.shape)
        self._kl: NDArray[np.float64] | None = None
        self._top_token: int | None = None

    def questions(self) -> Questions:
        """Returns a question for each token of each choice, under the cases that need the whole vocabulary."""
        states = self.states[: self.normalised_cases]
        baselines = np.full_like(states, NO_KL)
        if self._choices.kl:
            # Column 0 is the prompt's last token. Every question about that state names the same baseline, so that its
            # logits are computed once.
            baselines[states == states[:, :1]] = states[0, 0]
        return Questions(states.ravel(), np.tile(self.tokens, self.normalised_cases), baselines.ravel())

    def take_answers(self, answers: Answers, span: slice) -> None:
        """Keeps the `span` of the batch's answers that replies to this prompt's questions."""
        shape = (self.normalised_cases, -1)
        self._token_logprobs[: self.normalised_cases] = answers.logprob[span].reshape(shape)
        self._top_token = int(answers.top_ids[span.start, 0])
        if self._choices.kl:
            self._kl = answers.kl[span].reshape(shape)[:, :1].astype(np.float64)

    def take_logits(self, logits: NDArray[np.float32]) -> None:
        self._token_logprobs[self.normalised_cases :] = logits

    def result(self) -> ChoiceLogprobs:
        lengths = [len(choice) for choice in self._choices.tokens]
        first_columns = list(accumulate(lengths[:-1], initial=0))
        logprobs = np.add.reduceat(self._token_logprobs, first_columns, axis=1)
        return ChoiceLogprobs(logprobs, self._kl, self._top_token)


def _normalised_cases(choices: Choices, cases: int) -> int:
    """Counts the leading cases that need the whole vocabulary. For the others, the choices' logits are enough."""
    single_tokens = all(len(choice) == 1 for choice in choices.tokens)
    if choices.kl or not choices.logits_suffice or not single_tokens:
        return cases
    return 1 if choices.baseline else 0
