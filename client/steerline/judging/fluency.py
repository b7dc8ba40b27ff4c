"""Fluency: a reply that is empty or loops is not fluent."""

from collections.abc import Sequence

from steerline.judging import rules
from steerline.judging.asking import Reply
from steerline.runner.runner import Runner

_LOOP = 0.25  # the share of repetition at which a reply scores 0.5


async def fluency(runner: Runner, replies: Sequence[Reply], description: str) -> list[float]:
    """Returns a number from 0 to 1 for each reply."""
    return [
        0.0 if rules.is_empty(reply.text) else max(1 - rules.repetition(reply.text) / (2 * _LOOP), 0.0)
        for reply in replies
    ]
