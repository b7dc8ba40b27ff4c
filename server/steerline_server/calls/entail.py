"""Entail: how far each text entails a hypothesis, by a small model that is fetched at its first use."""

import asyncio
import functools
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from steerline_data.errors import SteerlineError
from steerline_server.calls.common import Backend
from steerline_server.errors import Cancelled
from steerline_server.limits import OverLimit

if TYPE_CHECKING:
    from steerline_server.entailment.classifier import Classifier

DEFAULT_MODEL = "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33"
MODEL_VARIABLE = "STEERLINE_JUDGE_MODEL"
_MOST_CHARACTERS = 1 << 20  # in all the texts and hypotheses of a call
_ONE_CALL_AT_A_TIME = threading.Lock()


class Entailed(NamedTuple):
    probs: list[float]
    model: str
    revision: str


async def entail(backend: Backend, texts: Sequence[str], hypotheses: Sequence[str]) -> Entailed:
    """Returns the probability that each text entails its hypothesis. A call with no texts only names the model."""
    if len(texts) != len(hypotheses):
        raise SteerlineError(f"there are {len(texts)} texts and {len(hypotheses)} hypotheses; give one for each text")
    backend.limits.check("prompts", len(texts), "texts", "split them")
    characters = sum(map(len, texts)) + sum(map(len, hypotheses))
    if characters > _MOST_CHARACTERS:
        raise OverLimit(f"{characters} characters to judge are over the limit of {_MOST_CHARACTERS}; split them")
    ended = threading.Event()
    # The thread ends with the call, and its OpenMP workers with it. While a process has more of those than cores,
    # they all sleep between operations, which slows the engine's.
    thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="entail")
    try:
        return await asyncio.wrap_future(thread.submit(_entail, texts, hypotheses, ended))
    finally:
        ended.set()
        thread.shutdown(wait=False)


def _entail(texts: Sequence[str], hypotheses: Sequence[str], ended: threading.Event) -> Entailed:
    def check_cancelled() -> None:
        if ended.is_set():
            raise Cancelled

    with _ONE_CALL_AT_A_TIME:
        check_cancelled()
        classifier = _classifier(os.environ.get(MODEL_VARIABLE) or DEFAULT_MODEL)
        probs = classifier.probs(texts, hypotheses, check_cancelled) if texts else []
    return Entailed(probs, classifier.name, classifier.revision)


@functools.cache
def _classifier(model: str) -> "Classifier":
    """Returns the loaded model. After a failure, the next call tries again."""
    from steerline_server.entailment.classifier import Classifier  # which imports transformers

    try:
        return Classifier(model)
    except SteerlineError as error:
        raise SteerlineError(
            f"the default judge has no model: {error}. Start the server with {MODEL_VARIABLE} set to the hub name or "
            "the folder of an entailment model, or choose another judge"
        ) from None
