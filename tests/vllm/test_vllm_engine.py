"""The engine from inside: its options, and what is left when callers go away."""

import asyncio
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from running import CRAMPED, flags

import steerline as sl
from steerline_data.positions import parse_positions
from steerline_data.sites import Site
from steerline_server.engines.base import never_pause
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.edits.edit import CaseList, Edit
from steerline_server.engines.edits.operators import RankOne
from steerline_server.engines.generation import Generation, MonitorDirection, Sample
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.own_tokens import OwnTokens, TokenLogprobs
from steerline_server.engines.readouts.states import Activations, StateLens, States, StateValues
from steerline_server.engines.vllm.client import remote_head
from steerline_server.engines.vllm.client.engine import VllmEngine
from steerline_server.engines.vllm.client.remote_head import RemoteHead
from steerline_server.engines.vllm.client.start import engine_config


@pytest.fixture(scope="module")
def engine(tiny_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        started = VllmEngine(find_checkpoint(str(tiny_model())), None, 4, [*flags(CRAMPED), "--enforce-eager"])
    yield started
    started._client.close()


def assert_nothing_left(engine):
    client = engine._client
    deadline = time.monotonic() + 30
    while client._inboxes and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.5)  # a request that ran on would read more
    assert (client._inboxes, client._llm.get_num_unfinished_requests()) == ({}, 0)
    assert client.submit(client._llm.collective_rpc("take_steerline_reports")).result() == [b"\x90"]  # an empty list


def generation(max_tokens, stop_tokens=()):
    sample = Sample(monitors=[MonitorDirection(Site(1), np.ones(64, np.float32) / 8)])
    return Generation((5, 6), (), sample, max_tokens, frozenset(stop_tokens))


async def first(count, stream):
    tokens = []
    async with aclosing(stream):
        async for token in stream:
            tokens.append(token.id)
            if len(tokens) == count:
                break
    return tokens


def test_closing_a_generation_aborts_its_request(engine):
    asyncio.run(first(2, engine.generate(generation(700), backlog=999)))
    # Left to run, it would take seconds more.
    time.sleep(0.5)
    assert engine._client._llm.get_num_unfinished_requests() == 0
    assert_nothing_left(engine)


def test_a_generation_ends_with_a_stop_token(engine):
    free = asyncio.run(first(8, engine.generate(generation(8), backlog=999)))
    stop_token = free[3]
    stopped = asyncio.run(first(8, engine.generate(generation(8, [stop_token]), backlog=999)))
    assert stopped == free[: free.index(stop_token) + 1]
    assert_nothing_left(engine)


def test_a_generation_whose_reader_falls_far_behind_is_ended(engine):
    async def slowly():
        async with aclosing(engine.generate(generation(700), backlog=4)) as stream:
            async for _ in stream:
                await asyncio.sleep(0.3)

    with pytest.raises(sl.SteerlineError, match="fell 4 tokens behind"):
        asyncio.run(slowly())
    assert_nothing_left(engine)


def test_abandoning_a_batch_aborts_its_requests(engine):
    items = [
        Item((token,) * 700, CaseList([()]), (States((Site(0),), range(700), Activations(64)),))
        for token in range(2, 300)
    ]
    deadline = time.monotonic() + 1

    def pause():
        if time.monotonic() > deadline:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        engine.run(items, pause)
    assert_nothing_left(engine)


def test_a_loss_is_the_same_for_a_model_whose_head_was_not_found(engine, monkeypatch):
    item = Item(tuple(range(5, 75)), CaseList([()]), (OwnTokens(range(1, 70), top=2),))
    scored = Item((5, 6), CaseList([()]), (Choices(((7,), (8,))),))

    def logprobs():
        _, output, _ = engine.run([scored, item, scored], never_pause).outputs  # which share its steps
        return output.of(TokenLogprobs)

    from_head = logprobs()
    monkeypatch.setattr(engine, "info", replace(engine.info, readouts=("choices", "states", "sample", "nll")))
    monkeypatch.delattr(RemoteHead, "answer")
    from_vllm = logprobs()
    np.testing.assert_allclose(from_vllm.logprobs, from_head.logprobs, atol=1e-3, rtol=0)
    np.testing.assert_allclose(from_vllm.top_logprobs, from_head.top_logprobs, atol=1e-3, rtol=0)
    assert from_vllm.top_ids.tolist() == from_head.top_ids.tolist()
    assert from_vllm.greedy.tolist() == from_head.greedy.tolist()


def test_states_that_take_many_messages_to_the_head_give_what_one_does(engine, monkeypatch):
    cases = CaseList([(), (Edit(Site(1, "mlp_out"), parse_positions("all"), RankOne(None, erase=True)),)])
    loss = Item(tuple(range(5, 35)), cases, (OwnTokens(range(1, 30), kl=True),))
    lens = Item(tuple(range(5, 35)), CaseList([()]), (States((Site(0), Site(2)), range(30), StateLens(2)),))

    def numbers():
        of_loss, of_lens = engine.run([loss, lens], never_pause).outputs
        logprobs = of_loss.of(TokenLogprobs)
        return logprobs.logprobs, logprobs.kl, of_lens.of(StateValues).values

    at_once = numbers()
    monkeypatch.setattr(remote_head, "_MESSAGE_BYTES", 7 * 64 * 4)
    with mock.patch.object(engine._client, "ask_workers", wraps=engine._client.ask_workers) as ask_workers:
        in_parts = numbers()
    methods = Counter(call.args[0] for call in ask_workers.call_args_list)
    assert methods["answer_for_steerline"] == 20
    assert methods["lens_for_steerline"] >= 9
    for ours, expected in zip(in_parts, at_once, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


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
