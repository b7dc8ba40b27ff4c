"""Entail: how far each text entails a hypothesis, by a small model that is fetched at its first use."""

from collections.abc import Sequence

from steerline_data.errors import SteerlineError
from steerline_server.calls.common import Backend
from steerline_server.entailment.entailer import Entailed
from steerline_server.limits import OverLimit

_MOST_CHARACTERS = 1 << 20  # in all the texts and hypotheses of a call


async def entail(backend: Backend, texts: Sequence[str], hypotheses: Sequence[str]) -> Entailed:
    """Returns the probability that each text entails its hypothesis. A call with no texts only names the model."""
    if len(texts) != len(hypotheses):
        raise SteerlineError(f"there are {len(texts)} texts and {len(hypotheses)} hypotheses; give one for each text")
    backend.limits.check("prompts", len(texts), "texts", "split them")
    characters = sum(map(len, texts)) + sum(map(len, hypotheses))
    if characters > _MOST_CHARACTERS:
        raise OverLimit(f"{characters} characters to judge are over the limit of {_MOST_CHARACTERS}; split them")
    return await backend.entailer.entail(texts, hypotheses)
