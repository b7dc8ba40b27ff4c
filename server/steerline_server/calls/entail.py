"""Entail: how far each text entails a hypothesis."""

from collections.abc import Sequence
from typing import NamedTuple

from steerline_server.calls.common import Backend


class Entailed(NamedTuple):
    probs: list[float]
    model: str
    revision: str


async def entail(backend: Backend, texts: Sequence[str], hypotheses: Sequence[str]) -> Entailed:
    raise NotImplementedError
