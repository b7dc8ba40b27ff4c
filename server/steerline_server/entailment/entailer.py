"""Loads the judging model at its first use, and runs one call on it at a time.

A call waits on the event loop, for the model and for its turn. So it can be cancelled, and holds no thread meanwhile.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from steerline_data.errors import SteerlineError
from steerline_server.errors import Cancelled

if TYPE_CHECKING:
    from steerline_server.entailment.classifier import Classifier

DEFAULT_MODEL = "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33"
DEFAULT_REVISION = "262ae02f29173eec1c250f90804dc7edc677dcff"  # to which the SDK's default judge was fitted
MODEL_VARIABLE = "STEERLINE_JUDGE_MODEL"
T = TypeVar("T")


class Entailed(NamedTuple):
    probs: list[float]
    model: str
    revision: str


def load_classifier() -> "Classifier":
    from steerline_server.entailment.classifier import Classifier  # which imports transformers

    model = os.environ.get(MODEL_VARIABLE) or DEFAULT_MODEL
    try:
        return Classifier(model, DEFAULT_REVISION if model == DEFAULT_MODEL else None)
    except SteerlineError as error:
        raise SteerlineError(
            f"the default judge has no model: {error}. Start the server with {MODEL_VARIABLE} set to the hub name or "
            "the folder of an entailment model, or choose another judge"
        ) from None


class Entailer:
    def __init__(self, load: Callable[[], "Classifier"] = load_classifier) -> None:
        self._load = load
        self._loading: asyncio.Future[Classifier] | None = None
        self._running: asyncio.Future[list[float]] | None = None  # the latest call's work
        self._turn = asyncio.Lock()

    async def entail(self, texts: Sequence[str], hypotheses: Sequence[str]) -> Entailed:
        classifier = await self._classifier()
        probs = await self._probs(classifier, texts, hypotheses) if texts else []
        return Entailed(probs, classifier.name, classifier.revision)

    async def _classifier(self) -> "Classifier":
        """Returns the model. All calls wait for one load, which outlives them. If it failed, the next tries again."""
        if self._loading is None or (self._loading.done() and self._loading.exception()):
            self._loading = _in_a_thread(self._load)
        return await _result_of(self._loading)

    async def _probs(self, classifier: "Classifier", texts: Sequence[str], hypotheses: Sequence[str]) -> list[float]:
        ended = threading.Event()

        def check_cancelled() -> None:
            if ended.is_set():
                raise Cancelled

        async with self._turn:
            # A cancelled call's thread has its batch to finish, and two threads cannot share the tokenizer.
            if self._running:
                await asyncio.wait([self._running])
            self._running = _in_a_thread(lambda: classifier.probs(texts, hypotheses, check_cancelled))
            try:
                return await _result_of(self._running)
            finally:
                ended.set()


def _in_a_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Starts the work in a thread of its own, which cannot keep the server from exiting.

    The thread ends with the work, and its OpenMP workers with it. While a process has more of those than cores, they
    all sleep between operations, which slows the engine's.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="entail", daemon=True).start()
    future = asyncio.wrap_future(outcome)
    future.add_done_callback(asyncio.Future.exception)  # so that asyncio logs no failure whose callers have all left
    return future


async def _result_of(future: asyncio.Future[T]) -> T:
    """Waits for the future, and leaves it running if this call is cancelled."""
    await asyncio.wait([future])
    return future.result()
