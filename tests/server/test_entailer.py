"""How calls wait for the judging model, and which revision of it is loaded."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from steerline_server.entailment import classifier, entailer
from steerline_server.entailment.entailer import Entailer


def stand_in(probs):
    return SimpleNamespace(name="judge", revision="1", probs=probs)


async def cancel_once_waiting(call):
    task = asyncio.create_task(call)
    await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_calls_that_give_up_on_a_stalled_download_leave_no_thread_and_a_later_one_gets_the_model():
    downloaded = threading.Event()

    def load():
        assert downloaded.wait(60)
        return stand_in(lambda *_: [0.5])

    async def calls():
        judge = Entailer(load)
        before = set(threading.enumerate())
        for _ in range(5):
            await cancel_once_waiting(judge.entail(["cat"], ["cats"]))
        [loading] = set(threading.enumerate()) - before
        assert loading.daemon
        downloaded.set()
        return await judge.entail(["cat"], ["cats"])

    assert asyncio.run(calls()).probs == [0.5]


def test_a_call_waits_for_the_batch_of_one_that_was_cancelled():
    batch_is_done = threading.Event()
    started = []

    def probs(texts, hypotheses, between_batches):
        started.append(texts[0])
        assert batch_is_done.wait(60)
        between_batches()
        return [0.5]

    async def calls():
        judge = Entailer(lambda: stand_in(probs))
        await judge.entail([], [])
        for text in ("first", "second"):
            await cancel_once_waiting(judge.entail([text], ["cats"]))
        batch_is_done.set()
        return await judge.entail(["third"], ["cats"])

    assert asyncio.run(calls()).probs == [0.5]
    assert started == ["first", "third"]


def test_only_the_default_model_is_pinned(monkeypatch):
    monkeypatch.setattr(classifier, "Classifier", lambda model, revision: (model, revision))
    monkeypatch.delenv(entailer.MODEL_VARIABLE, raising=False)
    assert entailer.load_classifier() == (entailer.DEFAULT_MODEL, "262ae02f29173eec1c250f90804dc7edc677dcff")
    monkeypatch.setenv(entailer.MODEL_VARIABLE, "another/model")
    assert entailer.load_classifier() == ("another/model", None)
