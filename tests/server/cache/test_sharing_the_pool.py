"""Callers who share a small KV pool: none fails for another's overflow, or waits for room that another does not use."""

import asyncio
import threading
from contextlib import aclosing, closing
from itertools import pairwise

import numpy as np
import pytest

import steerline as sl
from steerline_data.sites import Site
from steerline_server.engines.base import nothing_follows
from steerline_server.engines.generation import MonitorDirection, Penalties
from steerline_server.scheduling.chunks import Usage
from steerline_server.scheduling.time_share import TimeShare
from support import tiny
from support.in_process import InProcess, assert_greedy
from support.pools import (
    CHOICES,
    ONE_IN_FOUR_IS_FULL,
    OVERFLOW,
    assert_same_outputs,
    assert_same_tokens,
    poison_unused_slots,
)
from support.stepping import Stepper

POOL = 200  # tokens


def prompts(count, length, seed=0):
    return np.random.default_rng(seed).integers(2, 300, (count, length)).tolist()


def with_pool(folder, vectors, tokens=POOL, prefix_tokens=None):
    """Returns an engine whose pool holds so many tokens, on either path."""
    roomy = InProcess(folder, vectors, kv_cache_bytes=1 << 30).engine
    token_bytes = round((1 << 30) / roomy.longest_generation)
    prefix_bytes = (tokens if prefix_tokens is None else prefix_tokens) * token_bytes
    served = InProcess(folder, vectors, kv_cache_bytes=tokens * token_bytes, prefix_cache_bytes=prefix_bytes)
    assert served.engine.longest_generation == tokens + 1
    return served


def bulk_items(served, seed=1):
    """Returns a batch that would fill the pool several times over."""
    return [served.item(prompt, choices=CHOICES) for prompt in prompts(20, 30, seed)]


def at_first_pause(action):
    """Returns a `pause` that does the action once."""
    waiting = [action]

    def pause():
        if waiting:
            waiting.pop()()

    return pause


def test_beside_a_bulk_batch_an_overflow_fails_only_its_own_generation(tiny_model, vectors, reference):
    served = with_pool(tiny_model(), vectors)
    good = prompts(2, 20)
    with closing(Stepper(served.engine, prefill_tokens=19)) as stepper:
        callers = [stepper.start(served.generation(prompt)) for prompt in good]
        overflowing = [stepper.start(served.generation(prompt, [OVERFLOW], 1)) for prompt in prompts(6, 20, seed=2)]
        stepper.step()  # which promises them nearly all of the pool
        served.run(bulk_items(served), at_first_pause(stepper.finish))
    for prompt, caller in zip(good, callers, strict=True):
        assert len(caller.tokens) == 12
        assert_greedy(reference, prompt, [], vectors, caller.tokens)
    assert [[token.finite for token in caller.tokens] for caller in overflowing] == [[False]] * 6


@pytest.mark.parametrize("history", ["cold", "cached", "planned ahead", "one long prompt"])
def test_a_new_generation_ends_inside_a_bulk_batch_that_could_fill_the_pool(history, tiny_model, vectors, reference):
    served = with_pool(tiny_model(), vectors)
    items = bulk_items(served)
    if history == "cached":  # so that the batch pins what it finds, and takes little
        for item in items[:4]:
            served.run([item])
    elif history == "planned ahead":
        served.engine.run(bulk_items(served, seed=2), lambda: None, lambda: items)
    elif history == "one long prompt":
        items = [served.item(prompts(1, 3 * POOL, seed=1)[0], choices=CHOICES)]
    [prompt] = prompts(1, POOL // 2 - 12)

    with closing(Stepper(served.engine)) as stepper:
        caller = stepper.start(served.generation(prompt))
        outputs = served.run(items, at_first_pause(stepper.finish))
    assert caller.steps == list(range(2, 14))  # after one step of prefill
    assert_greedy(reference, prompt, [], vectors, caller.tokens)
    assert_same_outputs(outputs, InProcess(tiny_model(), vectors).run(items))


def test_a_bulk_batch_leaves_room_however_much_the_running_generations_hold(tiny_model, vectors):
    served = with_pool(tiny_model(), vectors)
    with closing(Stepper(served.engine)) as stepper:
        stepper.start(served.generation(prompts(1, 110)[0]))
        stepper.step()
        late = stepper.start(served.generation(prompts(1, 20, seed=2)[0]))
        served.run(bulk_items(served), at_first_pause(stepper.finish))
    assert late.steps[0] == 3


def test_each_batch_of_a_sweep_finds_prompts_that_fill_half_of_the_pool(tiny_model, vectors):
    served = with_pool(tiny_model(), vectors, prefix_tokens=POOL // 2)
    [prompt] = prompts(1, POOL // 4 - 2)  # a token takes a second slot for its states
    steers = [sl.Steer("a", [1], alpha=alpha) for alpha in range(1, 6)]
    batches = [[served.item(prompt, [[], [steer]], CHOICES[:1])] for steer in steers]
    work = [served.engine.run(batch, lambda: None, following.copy).work for batch, following in pairwise(batches)]
    assert work[1:] == [len(prompt) * 2 / 4] * 3  # only the steered rows, through two of the four layers


def test_a_generation_that_needs_most_of_the_pool_is_admitted_when_the_bulk_batch_ends(
    tiny_model, vectors, monkeypatch
):
    served = with_pool(tiny_model(), vectors)
    served.engine.batch_tokens = 400
    run = served.engine.run
    bulk_is_open = threading.Event()
    generation_waits = threading.Event()
    order = []

    def watched(items, pause, following=nothing_follows):
        if items[0].stream:
            order.append("generation")
            return run(items, pause, following)

        def paused():
            bulk_is_open.set()
            assert generation_waits.wait(30)
            pause()

        order.append("bulk")
        try:
            return run(items, paused, following)
        finally:
            bulk_is_open.clear()

    monkeypatch.setattr(served.engine, "run", watched)
    # At worst, urgent work has used up its time whenever a bulk batch ends.
    monkeypatch.setattr(TimeShare, "may_cut_in", lambda share, now: bulk_is_open.is_set())

    async def work(scheduler):
        async def score(seed):
            return [outputs async for outputs in scheduler.run(bulk_items(served, seed), Usage())]

        scoring = asyncio.gather(*map(score, range(1, 4)))
        await asyncio.to_thread(bulk_is_open.wait, 30)
        async with aclosing(scheduler.generate(served.generation(prompts(1, POOL - 20)[0]), Usage())) as tokens:
            first = asyncio.ensure_future(anext(tokens))
            await asyncio.sleep(0)
            generation_waits.set()
            await asyncio.gather(first, scoring)

    served.scheduled(work)
    assert order[:3] == ["bulk", "bulk", "generation"]


@pytest.mark.parametrize("architecture", ["llama", "falcon"])
def test_generations_that_may_each_fill_the_pool_start_together(architecture, tiny_model, vectors):
    served = with_pool(tiny_model(architecture), vectors)
    with closing(Stepper(served.engine)) as stepper:
        callers = [stepper.start(served.generation(prompt, count=POOL - 10)) for prompt in prompts(4, 10)]
        for _ in range(10):
            stepper.step()
        for caller in callers:
            stepper.cancel(caller)
        stepper.finish()
    assert len(callers[0].steps) >= 9
    assert all(caller.steps == callers[0].steps for caller in callers)


def varied_generations(served):
    """Returns generations with every kind of state that must outlast being set aside."""
    monitors = [MonitorDirection(Site(2), np.full(64, 1 / 8, np.float32))]
    gated = sl.Steer("a", [1], alpha=0.5, when={"vector": "b", "above": 0})
    on_answer = sl.Steer("a", [1], alpha=0.3, scale="relative", positions="answer")
    on_prompt = sl.Steer("b", [0], positions="last")
    penalised = {"min_p": 0.01, "penalties": Penalties(repetition=1.3, presence=0.5, frequency=0.2)}
    first, second, third = prompts(3, 12)
    return [
        served.generation(first, count=90),
        served.generation(second, [gated, on_prompt], 90, temperature=1, seed=1, monitors=monitors, **penalised),
        served.generation(second, [on_answer], 90, temperature=1, top_p=0.9, seed=2, monitors=monitors),
        served.generation(third, [on_prompt, on_answer, gated], 90, monitors=monitors, **penalised),
    ]


@pytest.mark.parametrize(
    ("architecture", "prefix_tokens"), [("llama", 0), ("llama", POOL), ("gemma3", 0), ("gemma3", POOL), ("falcon", 0)]
)
def test_generations_that_are_set_aside_come_out_as_if_they_had_never_stopped(
    architecture, prefix_tokens, tiny_model, vectors, tmp_path, monkeypatch
):
    if architecture == "gemma3":  # which packs what its window has passed
        tiny.save("gemma3", tmp_path, layer_types=ONE_IN_FOUR_IS_FULL, num_hidden_layers=4)
    folder = tmp_path if architecture == "gemma3" else tiny_model(architecture)
    roomy = InProcess(folder, vectors)
    expected = roomy.generate(varied_generations(roomy))
    served = with_pool(folder, vectors, 180, prefix_tokens)
    if served.info.path == "shared":
        poison_unused_slots(served, monkeypatch)

    with closing(Stepper(served.engine, prefill_tokens=40)) as stepper:
        callers = [stepper.start(generation) for generation in varied_generations(served)]
        stepper.finish()
    for caller, tokens in zip(callers, expected, strict=True):
        assert_same_tokens(caller.tokens, tokens)
        readings = [[token.readings for token in made] for made in (caller.tokens, tokens)]
        np.testing.assert_allclose(*readings, atol=1e-3, rtol=0)
    oldest, *_, youngest = callers
    assert oldest.steps[-1] - oldest.steps[0] == 89
    assert youngest.steps[0] < oldest.steps[-1] < youngest.steps[-1]
    assert youngest.was_set_aside
    assert served.engine.cache_info().used_bytes <= served.engine.cache_info().prefix_cache_bytes


def test_later_generations_do_not_pass_one_that_is_set_aside(tiny_model, vectors):
    served = with_pool(tiny_model(), vectors, prefix_tokens=0)
    with closing(Stepper(served.engine)) as stepper:
        older, younger = (stepper.start(served.generation(prompt, count=150)) for prompt in prompts(2, 10))
        later = []
        while not older.task.done():  # short ones keep coming, and each would fit
            later.append(stepper.start(served.generation([7, 8], count=2)))
            stepper.step()
        stepper.finish()
    assert not older.was_set_aside
    assert younger.was_set_aside
    stopped, resumed = max(pairwise(younger.steps), key=lambda steps: steps[1] - steps[0])
    assert resumed <= older.steps[-1] + 2
    assert not [caller for caller in later if stopped + 3 < caller.steps[0] < resumed]


@pytest.mark.parametrize("architecture", ["llama", "falcon"])
def test_a_generation_is_cancelled_while_it_is_set_aside(architecture, tiny_model, vectors):
    served = with_pool(tiny_model(architecture), vectors, prefix_tokens=0)
    with closing(Stepper(served.engine)) as stepper:
        older, younger = (stepper.start(served.generation(prompt, count=150)) for prompt in prompts(2, 10))
        while len(older.tokens) < 130:
            stepper.step()
        made = len(younger.tokens)
        assert made > 0 and younger.releases == 1
        behind = stepper.start(served.generation([7, 8], count=2))
        stepper.cancel(younger)
        stepper.finish()
        assert served.engine.cache_info().used_bytes == 0
        whole_pool = stepper.start(served.generation(prompts(1, POOL)[0], count=1))
        stepper.finish()
    assert [len(caller.tokens) for caller in (older, younger, behind, whole_pool)] == [150, made, 2, 1]
    assert behind.steps[-1] < older.steps[-1]
