"""From the last block's output to logprobs and KLs, with only a few rows' logits in memory at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from steerline_server.engines.planner.indices import Places, Tokens
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.readouts.head import VocabularyHead, rows_at_once

NO_KL = -1  # in place of a baseline


class Questions(NamedTuple):
    """Each asks for the logprob of `token` after one of the final states. Each array is [questions]."""

    state: Places
    token: Tokens
    baseline: Places  # the state from whose distribution the KL is taken, or NO_KL

    @classmethod
    def joined(cls, parts: Sequence["Questions"]) -> "Questions":
        return cls(
            state=np.concatenate([part.state for part in parts]),
            token=np.concatenate([part.token for part in parts]),
            baseline=np.concatenate([part.baseline for part in parts]),
        )


class Answers(NamedTuple):
    logprob: NDArray[np.float32]  # [questions]
    kl: NDArray[np.float32]  # [questions]: KL(baseline, state), or 0 for NO_KL
    top_ids: Tokens  # [questions, top]: the likeliest tokens after the question's state
    top_logprobs: NDArray[np.float32]  # [questions, top]


def answer_over_vocabulary(head: VocabularyHead, final_states: torch.Tensor, questions: Questions, top: int) -> Answers:
    """Answers the questions from whole distributions, each with its `top` likeliest tokens. `top` is 1 or more."""
    return _VocabularyScorer(head, final_states, questions, top).answers()


class _VocabularyScorer:
    """The questions about one state and one baseline are a *comparison*, and share a distribution and a KL.

    Comparisons are sorted by baseline, so that a run of them needs few baselines' logits. Those with none come first.
    """

    def __init__(self, head: VocabularyHead, final_states: torch.Tensor, questions: Questions, top: int) -> None:
        self._head = head
        self._final_states = final_states
        self._tokens = questions.token
        self._top = top

        # One integer for each pair, which sorts by baseline and then by state.
        keys = (questions.baseline - NO_KL) * len(final_states) + questions.state
        _, first_question, self._comparison_of = np.unique(keys, return_index=True, return_inverse=True)
        self._state = questions.state[first_question]  # [comparisons]
        self._baseline = questions.baseline[first_question]  # [comparisons]
        self._question_order = np.argsort(self._comparison_of, kind="stable")
        self._sorted_comparisons = self._comparison_of[self._question_order]

        # All results are allocated before the loop: `allocator.in_parts` says why.
        comparisons = len(first_question)
        self._logprobs = torch.empty(len(keys), device=head.device)  # in `_question_order`
        self._kls = torch.zeros(comparisons, device=head.device)
        self._top_logprobs = torch.empty(comparisons, top, device=head.device)
        self._top_ids = torch.empty(comparisons, top, dtype=torch.int64, device=head.device)

    def answers(self) -> Answers:
        step = max(rows_at_once(self._head) // 2, 1)  # a comparison takes up to two rows of logits
        for start in range(0, len(self._state), step):
            self._compute(slice(start, start + step))
        logprob = np.empty(len(self._tokens), np.float32)
        logprob[self._question_order] = self._logprobs.cpu().numpy()
        return Answers(
            logprob=logprob,
            kl=self._kls.cpu().numpy()[self._comparison_of],
            top_ids=self._top_ids.cpu().numpy()[self._comparison_of],
            top_logprobs=self._top_logprobs.cpu().numpy()[self._comparison_of],
        )

    def _compute(self, run: slice) -> None:
        """Fills in the results of a run of comparisons, and of their questions."""
        head = self._head
        device = head.device
        states = self._state[run]
        baselines = self._baseline[run]
        baselines = baselines[baselines != NO_KL]  # comparisons with a baseline come last in the run
        needed, logit_rows = np.unique(np.concatenate([states, baselines]), return_inverse=True)
        state_rows = upload(logit_rows[: len(states)], device)
        baseline_rows = upload(logit_rows[len(states) :], device)

        logits = head.logits(self._final_states[upload(needed, device)])  # [needed, vocabulary]
        if self._top > 1:
            ranked = logits.topk(self._top).indices  # first, since the softmax may overwrite the logits
            logprobs, _ = head.softmax.logprobs(logits)
        else:
            logprobs, best = head.softmax.logprobs(logits)
            ranked = best[:, None]
        self._top_ids[run] = ranked[state_rows]
        self._top_logprobs[run] = logprobs[state_rows[:, None], self._top_ids[run]]

        first_asked, stop_asked = self._sorted_comparisons.searchsorted([run.start, run.stop]).tolist()
        asked = slice(first_asked, stop_asked)  # the run's questions, in `_question_order`
        place_in_run = upload(self._sorted_comparisons[asked] - run.start, device)
        tokens = upload(self._tokens[self._question_order[asked]], device)
        self._logprobs[asked] = logprobs[state_rows[place_in_run], tokens]

        if len(baselines):
            first_compared = len(states) - len(baselines)
            kls = head.softmax.divergences(logprobs, baseline_rows, state_rows[first_compared:])
            self._kls[run][first_compared:] = kls.clamp_min(0)
