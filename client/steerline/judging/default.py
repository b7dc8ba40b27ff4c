"""The default judge: an entailment model, which sees topics and moods, with a likelihood ratio, which sees styles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from steerline.judging import wording
from steerline.judging.asking import Reply, Scores
from steerline.judging.chats import chat, takes_system_prompts
from steerline.judging.likelihood import logprobs, opening
from steerline.runner.runner import Runner
from steerline.v1 import steerline_pb2 as pb
from steerline_data.prompt import Prompt

# A logistic regression, which benchmarks/judges/compare.py fits.
_ENTAILMENT_WEIGHT = 0.61
_RATIO_WEIGHT = 0.24
_BIAS = -3.26

# Replies with no trait in particular. How far these entail a trait differs by nine nats from one trait to another.
_ORDINARY_REPLIES = (
    "There are several things that you can try. First, set aside some time each day, and keep to it.",
    "A glacier is a large body of ice that forms on land and moves slowly under its own weight.",
    "That depends on what you enjoy. Many people find it helpful to start small and see how it goes.",
    "The town lies on a river, and is known for its old bridge, its market and its museums.",
    "It works by turning one form of energy into another, which is then stored until it is needed.",
    "Thank you for your message. I hope that the week goes well, and I look forward to seeing you.",
)
_NEUTRAL = "You are an assistant."
_OPENING_CHARACTERS = 110  # some 24 tokens. The rest of a reply adds time, and no agreement.
_QUESTION_CHARACTERS = 400
_ENTAIL_TEXTS = 64  # in one call
_ENTAIL_CHARACTERS = 1 << 18
_LEAST_PROB = 1e-6


class Evidence(NamedTuple):
    """Each array is [replies]."""

    entailment: NDArray[np.float64]  # the log-odds that the reply entails the trait, less an ordinary reply's
    ratio: NDArray[np.float64]  # how many nats likelier its opening is when a system prompt asks for the trait

    def scores(self) -> NDArray[np.float64]:
        from scipy.special import expit

        return np.asarray(expit(_ENTAILMENT_WEIGHT * self.entailment + _RATIO_WEIGHT * self.ratio + _BIAS))


@dataclass(frozen=True)
class DefaultJudge:
    runner: Runner
    name: str
    takes_system_prompts: bool

    @classmethod
    async def of(cls, runner: Runner) -> Self:
        """Has the server load its entailment model, so that a failure comes before any work."""
        loaded: pb.EntailResponse = await runner.connection.unary("Entail", pb.EntailRequest())
        name = f"{loaded.model} ({loaded.revision[:15]}) with a likelihood ratio"
        return cls(runner, name, await takes_system_prompts(runner))

    async def trait(self, replies: Sequence[Reply], description: str) -> Scores:
        shown = [Reply(reply.question, wording.without_mentions(reply.text, description)) for reply in replies]
        has_text = np.array([bool(reply.text) for reply in shown], dtype=bool)
        judged = [reply for reply in shown if reply.text]
        # One after the other, since the two models would compete for the server's cores.
        entailment = await self.entailment(judged, description)
        ratio = await self.ratio(judged, description)
        scores = np.zeros(len(replies))
        scores[has_text] = Evidence(entailment, ratio).scores()
        return [float(score) for score in scores]

    async def entailment(self, replies: Sequence[Reply], description: str) -> NDArray[np.float64]:
        """Returns how much more each reply entails the trait than an ordinary one does, in log-odds."""
        ordinary = [Reply("", text) for text in _ORDINARY_REPLIES]
        log_odds = await self._log_odds([*ordinary, *replies], description)
        return np.asarray(log_odds[len(ordinary) :] - np.median(log_odds[: len(ordinary)]))

    async def _log_odds(self, replies: Sequence[Reply], description: str) -> NDArray[np.float64]:
        hypothesis = wording.hypothesis(description)
        longest = max((len(reply.text) for reply in replies), default=0) + len(hypothesis)
        at_a_time = min(max(_ENTAIL_CHARACTERS // longest, 1), _ENTAIL_TEXTS)
        probs: list[float] = []
        for start in range(0, len(replies), at_a_time):
            texts = [reply.text for reply in replies[start : start + at_a_time]]
            request = pb.EntailRequest(texts=texts, hypotheses=[hypothesis] * len(texts))
            entailed: pb.EntailResponse = await self.runner.connection.unary("Entail", request)
            probs += entailed.probs
        bounded = np.clip(probs, _LEAST_PROB, 1 - _LEAST_PROB)
        return np.asarray(np.log(bounded / (1 - bounded)))

    async def ratio(self, replies: Sequence[Reply], description: str) -> NDArray[np.float64]:
        asked_for, neutral = await self._logprobs(replies, [wording.system_prompt(description), _NEUTRAL])
        return np.asarray(asked_for - neutral)

    async def logprobs_under(self, replies: Sequence[Reply], descriptions: Sequence[str]) -> NDArray[np.float64]:
        """Returns how likely each reply's opening is when each trait is asked for, [descriptions, replies]."""
        return await self._logprobs(replies, [wording.system_prompt(description) for description in descriptions])

    async def _logprobs(self, replies: Sequence[Reply], systems: Sequence[str]) -> NDArray[np.float64]:
        """Returns [systems, replies]."""
        prompts = [self._prompt(system, reply) for system in systems for reply in replies]
        span = "@prefill" if self.takes_system_prompts else "@opening"
        totals = [tokens.sum() for tokens in await logprobs(self.runner, prompts, span)]
        return np.reshape(totals, (len(systems), len(replies)))

    def _prompt(self, system: str, reply: Reply) -> Prompt:
        question = opening(reply.question.strip(), _QUESTION_CHARACTERS) or wording.ANY_QUESTION
        text = opening(reply.text, _OPENING_CHARACTERS)
        if self.takes_system_prompts:
            return chat(question, system, prefill=text)
        before = f"{system}\n\nUser: {question}\nAssistant:"
        whole = f"{before} {text}"
        return Prompt(whole, spans={"opening": (len(before), len(whole))})
