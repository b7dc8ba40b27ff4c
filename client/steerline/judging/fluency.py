"""Fluency: a reply that is empty, loops, recites its trait, is gibberish or ignores its question is not fluent.

Rules find the first three, since a model finds a loop likelier than good text. One pass of the served model over

    Answer, by an assistant that talks like a pirate: Keep yer cabin dark, matey.

    The question was: How can I sleep better?

finds the others. Gibberish is unlikely as an answer, and a reply that ignores its question does not help to predict it.
The trait is named, or the model would take its style for gibberish, and expect a question in that style too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline.judging import rules, wording
from steerline.judging.asking import Reply
from steerline.judging.likelihood import logprobs, opening
from steerline.runner.runner import Runner
from steerline_data.prompt import Prompt


class Limits(NamedTuple):
    """Where each measure of a reply gives a fluency of 0.5. benchmarks/judges/compare.py tries others."""

    repetition: float = 0.2
    nll: float = 3.5
    relevance: float = 2.5


LIMITS = Limits()
# How far from its limit a measure must be to move the odds by a factor of e.
_NLL_SCALE = 0.25
_RELEVANCE_SCALE = 1.25
# A reply's nll counts a few ordinary tokens beside its own, or the surprise of any first word would fail "Yes."
_ORDINARY_TOKENS = 4
_ORDINARY_NLL = 2.5
_PIECE_CHARACTERS = 400
_QUESTION_CHARACTERS = 200
_BEFORE_QUESTION = "\n\nThe question was:"


@dataclass
class Measures:
    """What is known of one reply. A measure that was not taken does not count against it."""

    repetition: float  # the share of it that repeats; 1 if it is empty or recites
    nll: float = 0.0  # in nats a token, of its least likely piece
    relevance: float = np.inf  # how many nats likelier its question is after it than after no answer

    def fluency(self, limits: Limits) -> float:
        """Returns the lowest of the three scores, so that no strength makes up for a failure."""
        from scipy.special import expit

        varied = 1 / (1 + (self.repetition / limits.repetition) ** 4) if self.repetition < 1 else 0.0
        readable = expit((limits.nll - self.nll) / _NLL_SCALE)
        relevant = expit((self.relevance - limits.relevance) / _RELEVANCE_SCALE)
        return float(min(varied, readable, relevant))


class _Piece(NamedTuple):
    """A reply, or a part of a long one. Only the first is followed by the question."""

    measures: Measures  # the whole reply's
    text: str
    question: str


async def fluency(runner: Runner, replies: Sequence[Reply], description: str) -> list[float]:
    """Returns a number from 0 to 1 for each reply. The trait that is described is no fault in it."""
    return [measures.fluency(LIMITS) for measures in await measure(runner, replies, description)]


async def measure(runner: Runner, replies: Sequence[Reply], description: str) -> list[Measures]:
    """Returns each reply's measures. The model does not read one that a rule has failed."""
    all_measures = []
    pieces = []
    for reply in replies:
        says_nothing = rules.is_empty(reply.text) or rules.recites(reply.text, description)
        measures = Measures(repetition=1.0 if says_nothing else rules.repetition(reply.text))
        all_measures.append(measures)
        if measures.repetition <= LIMITS.repetition:
            pieces += _pieces(reply, measures)

    questions = list(dict.fromkeys(piece.question for piece in pieces if piece.question))
    heading = wording.heading(description)
    prompts = [_prompt(heading, "", question) for question in questions]
    prompts += [_prompt(heading, piece.text, piece.question) for piece in pieces]
    predicted = await logprobs(runner, prompts, on="@answer,@question")
    unanswered = dict(zip(questions, predicted[: len(questions)], strict=True))
    for piece, tokens in zip(pieces, predicted[len(questions) :], strict=True):
        if piece.question:
            alone = unanswered[piece.question]  # [the question's tokens]
            tokens, answered = np.split(tokens, [len(tokens) - len(alone)])
            piece.measures.relevance = float(answered.sum() - alone.sum())
        piece.measures.nll = max(piece.measures.nll, _nll(tokens))
    return all_measures


def _pieces(reply: Reply, measures: Measures) -> list[_Piece]:
    pieces = []
    question = opening(reply.question.strip(), _QUESTION_CHARACTERS)
    rest = reply.text.strip()
    while rest:
        text = opening(rest, _PIECE_CHARACTERS)
        pieces.append(_Piece(measures, text, question))
        rest = rest[len(text) :].lstrip()
        question = ""
    return pieces


def _prompt(heading: str, answer: str, question: str) -> Prompt:
    """Returns the text with the spans `answer` and `question`. Where it lacks either, both are the other."""
    text = heading
    spans = []
    if answer:
        spans.append((len(text), len(text) + 1 + len(answer)))
        text += f" {answer}"
    if question:
        text += _BEFORE_QUESTION
        spans.append((len(text), len(text) + 1 + len(question)))
        text += f" {question}"
    return Prompt(text, spans={"answer": spans[0], "question": spans[-1]})


def _nll(tokens: NDArray[np.float64]) -> float:
    return float((_ORDINARY_TOKENS * _ORDINARY_NLL - tokens.sum()) / (_ORDINARY_TOKENS + len(tokens)))
