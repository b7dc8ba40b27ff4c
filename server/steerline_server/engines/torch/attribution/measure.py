"""From a run's final states to each pair's measure, to its gradient, and to the choices' logprobs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from steerline_server.engines.planner.indices import int_array
from steerline_server.engines.readouts.attribution import ScoredPrompt
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.gradients.rows import TextRows
from steerline_server.engines.torch.readouts.head import Head, rows_at_once
from steerline_server.engines.torch.readouts.logprobs import NO_KL, Questions, answer_over_vocabulary


class MeasureGradient(NamedTuple):
    by_final: torch.Tensor  # [rows, hidden]: of each row's own prompt's measure, divided by that prompt's unit
    # [prompts]: the largest size of an entry. So scaled, no prompt's gradient underflows on its way through a model in
    # float16, however large another's is.
    units: torch.Tensor


class Measure:
    """For prompts whose texts lie in `rows`, in turn. A *question* is one token of one choice of one prompt."""

    def __init__(
        self, prompts: Sequence[ScoredPrompt], values: Sequence[Sequence[float] | None], rows: TextRows, head: Head
    ) -> None:
        self._head = head
        self._choice_counts = [len(prompt.choices) for prompt in prompts]
        width = max(2, *self._choice_counts)  # of the table of choices, [prompts, width]

        predicting_rows = []
        tokens: list[int] = []
        table_entries = []  # in that table, flattened
        first_text = 0
        for number, prompt in enumerate(prompts):
            row_after = _rows_by_continuation(prompt, first_text, rows)
            first_text += len(prompt.continuations)
            for column, choice in enumerate(prompt.choices):
                predicting_rows += [row_after[choice[:length]] for length in range(len(choice))]
                tokens += choice
                table_entries += [number * width + column] * len(choice)
        self._rows = int_array(predicting_rows)  # each of these is [questions]
        self._tokens = int_array(tokens)
        self._table_entries = int_array(table_entries)
        self._prompt_numbers = self._table_entries // width

        # A choice that is not there has no probability. But a lone choice's measure is its own logprob, which is its
        # log-odds against a second choice whose logprob is 0.
        self._empty_table = np.zeros((len(prompts), width), np.float32)
        self._values = np.zeros((len(prompts), width), np.float32)
        for number, count in enumerate(self._choice_counts):
            self._empty_table[number, max(count, 2) :] = -np.inf
            if values[number] is not None:
                self._values[number, :count] = values[number]
        self._has_values = np.array([of_prompt is not None for of_prompt in values])
        # Among several choices of one token each, the softmax's denominator cancels.
        has_lone_choice = min(self._choice_counts) == 1
        has_long_choice = len(tokens) > sum(self._choice_counts)
        self._needs_vocabulary = has_lone_choice or has_long_choice

    def of(self, final: torch.Tensor) -> torch.Tensor:
        """Returns [prompts]."""
        device = self._head.device
        table = upload(self._empty_table, device)
        entries = upload(self._table_entries, device)
        sums = table.flatten().index_add(0, entries, self._token_logprobs(final))
        logprobs = sums.view_as(table)
        log_odds = logprobs[:, 0] - logprobs[:, 1:].logsumexp(1)
        expected = (logprobs.softmax(1) * upload(self._values, device)).sum(1)
        return torch.where(upload(self._has_values, device), expected, log_odds)

    def with_gradient(self, final: torch.Tensor) -> MeasureGradient:
        with torch.enable_grad():
            states = final.detach().requires_grad_()
            [gradient] = torch.autograd.grad(self.of(states).sum(), states)  # no row belongs to two prompts
        rows = upload(self._rows, final.device)
        prompts = upload(self._prompt_numbers, final.device)
        at_questions = gradient[rows]  # every other row's is 0
        least = gradient.new_full([len(self._choice_counts)], torch.finfo(gradient.dtype).tiny)
        units = least.scatter_reduce(0, prompts, at_questions.abs().amax(1), "amax")
        gradient[rows] = at_questions / units[prompts, None]
        return MeasureGradient(gradient, units)

    def choice_logprobs(self, final: torch.Tensor) -> list[ChoiceLogprobs]:
        """Returns each prompt's scores, as the readout `Choices` would give them."""
        questions = Questions(self._rows, self._tokens, baseline=np.full_like(self._rows, NO_KL))
        answers = answer_over_vocabulary(self._head, final, questions, top=1)
        logprobs = np.zeros(self._empty_table.shape)
        np.add.at(logprobs.reshape(-1), self._table_entries, answers.logprob)
        first_questions = self._prompt_numbers.searchsorted(np.arange(len(logprobs)))  # each is about the prompt's end
        scores = []
        for of_prompt, count, question in zip(logprobs, self._choice_counts, first_questions, strict=True):
            top_token = int(answers.top_ids[question, 0])
            scores.append(ChoiceLogprobs(of_prompt[None, :count], kl=None, top_token=top_token))
        return scores

    def _token_logprobs(self, final: torch.Tensor) -> torch.Tensor:
        """Returns [questions]. Unless the vocabulary is needed, a prompt's are all off by one constant."""
        head = self._head
        distinct_rows, row_of_question = np.unique(self._rows, return_inverse=True)
        distinct_tokens, token_of_question = np.unique(self._tokens, return_inverse=True)
        states = final[upload(distinct_rows, head.device)]
        logits = head.logits_of(states, upload(distinct_tokens, head.device))  # [distinct rows, distinct tokens]
        if self._needs_vocabulary:
            # A few rows at a time, and again on the way back, so that no logits over the vocabulary are kept.
            step = max(rows_at_once(head) // 2, 1)  # the logits' gradient takes as much room as they do
            parts = states.split(step)
            denominators = [checkpoint(self._log_denominators, part, use_reentrant=False) for part in parts]
            logits = logits - torch.cat(denominators)
        return logits[upload(row_of_question, head.device), upload(token_of_question, head.device)]

    def _log_denominators(self, states: torch.Tensor) -> torch.Tensor:
        return self._head.logits(states).logsumexp(1, keepdim=True)


def _rows_by_continuation(prompt: ScoredPrompt, first_text: int, rows: TextRows) -> dict[Ids, int]:
    """Maps each start of a continuation, from the empty one on, to a row that predicts the token after it."""
    row_after = {}
    for text, continuation in enumerate(prompt.continuations, first_text):
        for length in range(len(continuation) + 1):
            row_after[continuation[:length]] = rows.row(text, len(prompt.tokens) - 1 + length)
    return row_after
