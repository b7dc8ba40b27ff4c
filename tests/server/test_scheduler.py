"""The scheduler over the real engine, watched through a wrapper that can hold a batch or fail it."""

import asyncio
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest

from steerline_data.positions import parse_positions
from steerline_data.sites import Site
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.edits.edit import CaseList, Edit
from steerline_server.engines.edits.operators import Direction, RankOne
from steerline_server.engines.generation import Generation, Sample
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.torch.engine import TorchEngine
from steerline_server.limits import Limits
from steerline_server.scheduling.chunks import Usage
from steerline_server.scheduling.scheduler import Scheduler
from support.serving import until


class Watched:
    def __init__(self, engine):
        self.engine, self.info, self.batch_tokens = engine, engine.info, 100
        self.costs = engine.costs
        self.cache_info = engine.cache_info
        self.is_alive = engine.is_alive
        self.started, self.finished = [], []
        self.entered, self.go = threading.Event(), threading.Event()

    def run(self, items, pause, following=tuple):
        firsts = [item.tokens[0] for item in items]
        self.started.append(firsts)
        self.entered.set()
        assert self.go.wait(30)
        result = self.engine.run(items, pause, following)
        self.finished.append(firsts)
        return result


@pytest.fixture(scope="module", params=["llama", "falcon"])
def engine(request, tiny_model):
    return TorchEngine(find_checkpoint(str(tiny_model(request.param))), device="cpu", prefix_cache_bytes=0)


def item(first, case=()):
    return Item((first, *range(2, 21)), CaseList([case]), (Choices(((5,), (6,))),))


def play(engine, first, others, cancel_first=False):
    """Holds the first call's first batch until the other calls are queued."""
    watched = Watched(engine)
    scheduler = Scheduler(watched, Limits())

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
    monkeypatch.setattr(
        "steerline_server.scheduling.scheduler._PATIENCE", 1e4
    )  # so that no slow machine runs out of it
    answer = Future.set_result
    monkeypatch.setattr(Future, "set_result", lambda future, result: (answer(future, result), time.sleep(lag)))
    watched = Watched(engine)
    scheduler = Scheduler(watched, Limits())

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
    np.testing.assert_allclose(
        bulk[0].of(ChoiceLogprobs).logprobs,
        engine.run([item(100)], lambda: None).outputs[0].of(ChoiceLogprobs).logprobs,
        atol=1e-4,
    )


def test_a_cancelled_call_stops_costing_compute(engine):
    watched, _ = play(engine, [item(first) for first in range(100, 120)], [[item(1)]], cancel_first=True)
    assert watched.finished == [[1]]
    assert len(watched.started) == 2


def test_a_failure_or_a_nan_reaches_only_its_own_caller_and_leaves_nothing_behind(engine):
    def steered(first, direction, alpha):
        return item(first, (Edit(Site(1), parse_positions("all"), RankOne(Direction(first, direction), alpha)),))

    before = engine.run([item(10)], lambda: None).outputs[0].of(ChoiceLogprobs).logprobs
    unit = np.full(64, 1 / 8, np.float32)
    _, (_, good, broken) = play(engine, [item(1)], [[item(10)], [steered(11, unit[:3], 1)]])
    _, (_, beside_nan, nan) = play(engine, [item(1)], [[item(10)], [steered(10, unit, 3e38)]])
    assert isinstance(broken, ValueError)
    assert not nan[0].is_finite()
    for outputs in (good, beside_nan):
        np.testing.assert_allclose(outputs[0].of(ChoiceLogprobs).logprobs, before, atol=1e-4)


def test_a_cancelled_generation_frees_its_room_and_running_ones_do_not_hold_up_scoring(engine):
    scheduler, endless = Scheduler(engine, Limits()), Generation((1, 2), (), Sample(), 1000)

    async def main():
        streams = [scheduler.generate(endless, Usage()) for _ in range(8)]
        await asyncio.gather(*map(anext, streams))
        assert len([some async for some in scheduler.run([item(1)], Usage())]) == 1
        assert all(one.sent < endless.max_tokens for one in scheduler._generations._all)
        for stream in streams:
            await stream.aclose()
        await asyncio.to_thread(until, lambda: not scheduler._generations._all)
        await asyncio.to_thread(scheduler.close)

    asyncio.run(main())
