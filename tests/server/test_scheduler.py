"""The scheduler over the real engine, watched through a wrapper that can hold a batch or fail it."""

import asyncio
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest

from steerline_data.positions import parse_positions
from steerline_data.sites import Site
from steerline_server.engines.base import nothing_follows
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

ITEM_TOKENS = 20


class WatchedEngine:
    """Holds every batch until `go` is set. It notes each batch as its items' first tokens, which name them."""

    def __init__(self, engine):
        self.engine = engine
        self.info = engine.info
        self.costs = engine.costs
        self.cache_info = engine.cache_info
        self.is_alive = engine.is_alive
        self.batch_tokens = 5 * ITEM_TOKENS
        self.started = []
        self.finished = []
        self.entered = threading.Event()
        self.go = threading.Event()

    def run(self, items, pause, following=nothing_follows):
        first_tokens = [item.tokens[0] for item in items]
        self.started.append(first_tokens)
        self.entered.set()
        assert self.go.wait(30)
        result = self.engine.run(items, pause, following)
        self.finished.append(first_tokens)
        return result


@pytest.fixture(scope="module", params=["llama", "falcon"])
def engine(request, tiny_model):
    return TorchEngine(find_checkpoint(str(tiny_model(request.param))), device="cpu", prefix_cache_bytes=0)


def item(first_token, case=()):
    tokens = (first_token, *range(2, ITEM_TOKENS + 1))
    return Item(tokens, CaseList([case]), (Choices(((5,), (6,))),))


def items(first_tokens):
    return [item(first_token) for first_token in first_tokens]


def logprobs_alone(engine, first_token):
    [output] = engine.run([item(first_token)], lambda: None).outputs
    return output.of(ChoiceLogprobs).logprobs


async def outputs_by_chunk(scheduler, items):
    return [outputs async for outputs in scheduler.run(items, Usage())]


def play(engine, first_call, later_calls=(), cancel_first=False):
    """Holds the first call's first batch until the later calls are queued. A call is a list of items.

    Returns the watched engine, and each call's outputs or its error.
    """
    watched = WatchedEngine(engine)
    scheduler = Scheduler(watched, Limits())

    async def call(items):
        return [output for outputs in await outputs_by_chunk(scheduler, items) for output in outputs]

    async def main():
        tasks = [asyncio.create_task(call(first_call))]
        await asyncio.to_thread(watched.entered.wait)
        tasks += [asyncio.create_task(call(items)) for items in later_calls]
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
    watched, _ = play(engine, [item(1)], [[item(first_token)] for first_token in range(10, 17)])
    assert watched.started == [[1], [10, 11, 12, 13, 14], [15, 16]]


def test_items_in_a_list_stay_in_one_batch(engine):
    watched, [outputs] = play(engine, [items([10, 11, 12]), items([20, 21, 22])])
    assert watched.started == [[10, 11, 12], [20, 21, 22]]
    assert len(outputs) == 6


@pytest.mark.parametrize("lag", [0, 0.1])  # with a lag, callers are back before the engine's thread goes on
def test_callers_that_call_again_at_once_stay_in_one_batch(engine, monkeypatch, lag):
    set_result = Future.set_result

    def set_result_and_lag(future, result):
        set_result(future, result)
        time.sleep(lag)

    monkeypatch.setattr(Future, "set_result", set_result_and_lag)
    # The scheduler waits so long for its callers that no slow machine runs out of that time.
    monkeypatch.setattr("steerline_server.scheduling.scheduler._PATIENCE", 1e4)
    watched = WatchedEngine(engine)
    scheduler = Scheduler(watched, Limits())

    async def caller(*first_tokens):
        for first_token in first_tokens:
            assert len(await outputs_by_chunk(scheduler, [item(first_token)])) == 1
            await asyncio.sleep(first_token / 1000)  # so that the callers come back at different times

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
    watched, (bulk, _) = play(engine, items(range(100, 120)), [[item(1)]])
    assert watched.finished[:2] == [[1], [100, 101, 102, 103, 104]]
    np.testing.assert_allclose(bulk[0].of(ChoiceLogprobs).logprobs, logprobs_alone(engine, 100), atol=1e-4)


def test_a_cancelled_call_stops_costing_compute(engine):
    watched, _ = play(engine, items(range(100, 120)), [[item(1)]], cancel_first=True)
    assert watched.finished == [[1]]
    assert len(watched.started) == 2


def test_a_failure_or_a_nan_reaches_only_its_own_caller_and_leaves_nothing_behind(engine):
    def steered(first_token, direction, alpha):
        addition = RankOne(Direction(first_token, direction), alpha)
        return item(first_token, (Edit(Site(1), parse_positions("all"), addition),))

    def beside_a_good_call(bad_item):
        """Returns the outputs of a good call, and what the bad call in the same batch gets."""
        _, (_, good, bad) = play(engine, [item(1)], [[item(10)], [bad_item]])
        return good, bad

    expected = logprobs_alone(engine, 10)
    unit = np.full(64, 1 / 8, np.float32)
    [beside_failure], failure = beside_a_good_call(steered(11, unit[:3], alpha=1))  # too short a direction
    [beside_overflow], [overflow] = beside_a_good_call(steered(10, unit, alpha=3e38))
    assert isinstance(failure, ValueError)
    assert not overflow.is_finite()
    for output in (beside_failure, beside_overflow):
        np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs, expected, atol=1e-4)


def test_a_cancelled_generation_frees_its_room_and_running_ones_do_not_hold_up_scoring(engine):
    scheduler = Scheduler(engine, Limits())
    endless = Generation((1, 2), (), Sample(), max_tokens=1000)

    async def main():
        streams = [scheduler.generate(endless, Usage()) for _ in range(8)]
        await asyncio.gather(*map(anext, streams))
        assert len(await outputs_by_chunk(scheduler, [item(1)])) == 1
        assert all(running.sent < endless.max_tokens for running in scheduler._generations._all)
        for stream in streams:
            await stream.aclose()
        await asyncio.to_thread(until, lambda: not scheduler._generations._all)
        await asyncio.to_thread(scheduler.close)

    asyncio.run(main())
