"""The default judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from steerline.judging.asking import Reply, Scores
from steerline.runner.runner import Runner
from steerline.v1 import steerline_pb2 as pb

_AT_A_TIME = 64


@dataclass(frozen=True)
class DefaultJudge:
    runner: Runner
    name: str

    @classmethod
    async def of(cls, runner: Runner) -> Self:
        """Has the server load its entailment model, so that a failure comes before any work."""
        loaded: pb.EntailResponse = await runner.connection.unary("Entail", pb.EntailRequest())
        return cls(runner, f"{loaded.model} ({loaded.revision[:15]})")

    async def trait(self, replies: Sequence[Reply], description: str) -> Scores:
        probs: list[float] = []
        for start in range(0, len(replies), _AT_A_TIME):
            texts = [reply.text for reply in replies[start : start + _AT_A_TIME]]
            request = pb.EntailRequest(texts=texts, hypotheses=[f"This text {description}."] * len(texts))
            probs += (await self.runner.connection.unary("Entail", request)).probs
        return probs
