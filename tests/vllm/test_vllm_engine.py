"""The engine from inside: its options, and what is left when callers go away."""

import asyncio
import time
from contextlib import aclosing

import numpy as np
import pytest
from running import CRAMPED, flags

import steerline as sl
from steerline_server.engines.base import Generation, Item, Read
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.vllm.engine import VllmEngine
from steerline_server.engines.vllm.start import engine_config


@pytest.fixture(scope="module")
def engine(tiny_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        started = VllmEngine(find_checkpoint(str(tiny_model())), None, 4, [*flags(CRAMPED), "--enforce-eager"])
    yield started
    started._link.close()


def assert_nothing_left(engine):
    link = engine._link
    deadline = time.monotonic() + 30
    while link._inboxes and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.5)  # a request that ran on would read more
    assert (link._inboxes, link._llm.get_num_unfinished_requests()) == ({}, 0)
    assert link.submit(link._llm.collective_rpc("take_steerline_parts")).result() == [b"\x90"]  # an empty list


def generation(max_tokens, stop_tokens=()):
    probes = [(1, np.ones(64, np.float32) / 8)]
    return Generation((5, 6), (), probes, max_tokens, frozenset(stop_tokens), 0, 1, 0, None, None)


async def first(count, stream):
    tokens = []
    async with aclosing(stream):
        async for token in stream:
            tokens.append(token.id)
            if len(tokens) == count:
                break
    return tokens


def test_closing_a_generation_aborts_its_request(engine):
    asyncio.run(first(2, engine.generate(generation(700))))
    # Left to run, it would take seconds more.
    time.sleep(0.5)
    assert engine._link._llm.get_num_unfinished_requests() == 0
    assert_nothing_left(engine)


def test_a_generation_ends_with_a_stop_token(engine):
    free = asyncio.run(first(8, engine.generate(generation(8))))
    assert asyncio.run(first(8, engine.generate(generation(8, [free[3]])))) == free[: free.index(free[3]) + 1]
    assert_nothing_left(engine)


def test_abandoning_a_batch_aborts_its_requests(engine):
    items = [Item((token,) * 700, [()], read=Read((0,), range(700))) for token in range(2, 300)]
    until = time.monotonic() + 1

    def pause():
        if time.monotonic() > until:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        engine.run(items, pause)
    assert_nothing_left(engine)


def test_vllm_s_options_are_passed_on_and_a_float32_checkpoint_stays_float32(tiny_model):
    given = ["-tp", "2", "--distributed-executor-backend", "mp", "--gpu-memory-utilization=0.25"]
    config = engine_config(find_checkpoint(str(tiny_model())), None, 4, given)
    assert (config.parallel_config.tensor_parallel_size, config.cache_config.gpu_memory_utilization) == (2, 0.25)
    assert str(config.model_config.dtype) == "torch.float32"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["--no-such-option"], "unrecognized"),
        (["--revision=v2"], "--revision cannot be passed on"),
        (["-tp", "3"], "divisible"),
        (['--speculative-config={"method": "ngram", "num_speculative_tokens": 2}'], "speculative decoding"),
    ],
)
def test_a_bad_option_is_one_clear_error(tiny_model, given, message):
    with pytest.raises(sl.SteerlineError, match=message):
        engine_config(find_checkpoint(str(tiny_model())), None, 4, given)
