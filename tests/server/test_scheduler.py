"""The scheduler over the real engine, watched through a wrapper that can hold a batch or fail it."""

import asyncio
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest

from steerline_data.positions import parse_positions
from steerline_server.engines.base import Edit, Effect, Generation, Item
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.torch.engine import TorchEngine
from steerline_server.scheduler import Scheduler, Usage


class Watched:
    def __init__(self, engine):
        self.engine, self.info, self.batch_tokens = engine, engine.info, 100
        self.started, self.finished = [], []
        self.entered, self.go = threading.Event(), threading.Event()

    def run(self, items, pause):
        firsts = [item.context[0] for item in items]
        self.started.append(firsts)
        self.entered.set()
        assert self.go.wait(30)
        result = self.engine.run(items, pause)
        self.finished.append(firsts)
        return result


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def engine(request, tiny_model):
    return TorchEngine(find_checkpoint(str(tiny_model(request.param))), device="cpu")


def item(first, variant=()):
    return Item((first, *range(2, 21)), [variant], ((5,), (6,)))


def play(engine, first, others, cancel_first=False):
    """Holds the first call's first batch until the other calls are queued."""
    watched = Watched(engine)
    scheduler = Scheduler(watched)

    async def call(items):
        return [output async for some in scheduler.run(items, Usage()) for output in some]

    async def main():
        tasks = [asyncio.create_task(call(first))]
        await asyncio.to_thread(watched.entered.wait)
        tasks += [asyncio.create_task(call(items)) for items in others]
        if cancel_first:
            tasks[0].cancel()
        await asyncio.sleep(0.05)
        watched.go.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    try:
        return watched, asyncio.run(main())
    finally:
        scheduler.close()


def test_waiting_callers_share_batches_up_to_the_token_budget(engine):
    watched, _ = play(engine, [item(1)], [[item(first)] for first in range(10, 17)])
    assert watched.started == [[1], [10, 11, 12, 13, 14], [15, 16]]


def test_items_in_a_list_stay_in_one_batch(engine):
    watched, [outputs] = play(engine, [[item(first + at) for at in range(3)] for first in (10, 20)], [])
    assert watched.started == [[10, 11, 12], [20, 21, 22]]
    assert len(outputs) == 6


@pytest.mark.parametrize("lag", [0, 0.1])  # with a lag, callers are back before the engine's thread goes on
def test_callers_that_call_again_at_once_stay_in_one_batch(engine, monkeypatch, lag):
    monkeypatch.setattr("steerline_server.scheduler._PATIENCE", 1e4)  # so that no slow machine runs out of it
    answer = Future.set_result
    monkeypatch.setattr(Future, "set_result", lambda future, result: (answer(future, result), time.sleep(lag)))
    watched = Watched(engine)
    scheduler = Scheduler(watched)

    async def caller(*firsts):
        for first in firsts:
            assert len([some async for some in scheduler.run([item(first)], Usage())]) == 1
            await asyncio.sleep(first / 1000)

    async def main():
        early = asyncio.create_task(caller(1, 10, 11))
        await asyncio.to_thread(watched.entered.wait)
        late = asyncio.gather(caller(20, 21), caller(30, 31))
        await asyncio.sleep(0.05)
        watched.go.set()
        await asyncio.gather(early, late)

    try:
        asyncio.run(asyncio.wait_for(main(), 60))
    finally:
        scheduler.close()
    assert [sorted(batch) for batch in watched.started] == [[1], [10, 20, 30], [11, 21, 31]]


def test_a_small_call_overtakes_a_bulk_batch_that_has_begun(engine):
    watched, (bulk, _) = play(engine, [item(first) for first in range(100, 120)], [[item(1)]])
    assert watched.finished[:2] == [[1], [100, 101, 102, 103, 104]]
    np.testing.assert_allclose(bulk[0].logprobs, engine.run([item(100)], lambda: None)[0][0].logprobs, atol=1e-4)


def test_a_cancelled_call_stops_costing_compute(engine):
    watched, _ = play(engine, [item(first) for first in range(100, 120)], [[item(1)]], cancel_first=True)
    assert watched.finished == [[1]]
    assert len(watched.started) == 2


def test_a_failure_or_a_nan_reaches_only_its_own_caller_and_leaves_nothing_behind(engine):
    def steered(first, direction, alpha):
        return item(first, (Edit(Effect(1, alpha, 0, 0, False, first, direction), parse_positions("all")),))

    before = engine.run([item(10)], lambda: None)[0][0].logprobs
    unit = np.full(64, 1 / 8, np.float32)
    _, (_, good, broken) = play(engine, [item(1)], [[item(10)], [steered(11, unit[:3], 1)]])
    _, (_, beside_nan, nan) = play(engine, [item(1)], [[item(10)], [steered(10, unit, 3e38)]])
    assert isinstance(broken, ValueError)
    assert not nan[0].finite()
    for outputs in (good, beside_nan):
        np.testing.assert_allclose(outputs[0].logprobs, before, atol=1e-4)


def test_cancelled_generations_free_their_slots_and_running_ones_do_not_hold_up_scoring(engine):
    scheduler = Scheduler(engine, decoder=engine.decoder)
    endless = Generation((1, 2), (), (), 1000, frozenset(), 0, 1, 0, None, None)

    async def main():
        streams = [scheduler.generate(endless) for _ in range(33)]  # one more than there are slots
        await asyncio.gather(*map(anext, streams[:32]))
        waiting = asyncio.ensure_future(anext(streams[32]))
        assert len([some async for some in scheduler.run([item(1)], Usage())]) == 1
        assert not waiting.done()
        await streams[0].aclose()
        await waiting
        assert 0 < max(one.made for one in scheduler._decoding.running) < endless.max_tokens
        assert len(scheduler._decoding.running) == 32
        for stream in streams:
            await stream.aclose()
        await asyncio.to_thread(scheduler.close)

    asyncio.run(main())
