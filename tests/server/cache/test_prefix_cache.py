"""The pool of keys and values: what later calls find there, and that it never changes an answer."""

import asyncio
from contextlib import aclosing, closing

import numpy as np
import pytest

import steerline as sl
from steerline_server.engines.base import nothing_follows
from steerline_server.limits import Limits
from steerline_server.scheduling.batch import compute
from steerline_server.scheduling.chunks import Usage
from support.forked import forked_client
from support.in_process import InProcess, assert_greedy
from support.pools import (
    CHOICES,
    OVERFLOW,
    STEMS,
    TOKEN_BYTES,
    assert_same_outputs,
    assert_same_tokens,
    collected,
    poison_unused_slots,
    pool_of,
)
from support.reference import assert_scores_equal
from support.serving import metric
from support.stepping import Stepper


class Cancelled(Exception):
    pass


def random_steers(rng):
    """Draws up to two steers, from so few options that they recur, and often differ in just one thing."""

    def pick(*options):
        return options[rng.integers(len(options))]

    return [
        sl.Steer(
            pick("a", "a", "b"),
            pick([0], [1], [1], [2], [3], [0, 2]),
            op=pick("add", "add", "clamp"),
            alpha=pick(0.5, 0.5, -0.5),
            site=pick("resid_post", "resid_post", "resid_post", "resid_pre", "attn_out"),
            scale=pick("absolute", "relative"),
            positions=pick("all", "all", "prompt", "last", "answer", "2:", "1"),
            when=pick(None, None, None, {"vector": "b", "above": 0}, {"vector": "b", "below": 0}),
        )
        for _ in range(pick(0, 1, 1, 2))
    ]


def random_prompt(rng):
    stem = STEMS[rng.integers(2)]
    length = rng.choice([4, 12, 24])
    return stem[:length] + [2] * rng.integers(3)


def random_call(rng, recent_steers):
    """Returns a function that makes one call on an engine. Its steers are often an earlier call's, perhaps reversed."""
    if rng.random() < 0.6:
        earlier = recent_steers[rng.integers(len(recent_steers))]
        order = rng.choice([1, -1])
        steers = earlier[::order]
    else:
        steers = random_steers(rng)
    recent_steers.append(steers)
    prompts = [random_prompt(rng) for _ in range(3)]
    kind = ["sweep", "score", "score and capture", "capture"][rng.integers(4)]
    other_steers = random_steers(rng)
    layer = int(rng.integers(4))
    site = str(rng.choice(["resid_post", "resid_post", "resid_pre", "mlp_out"]))
    overflows = rng.random() < 0.1

    cases = [[], steers, other_steers] if kind == "sweep" else [steers]
    choices = () if kind == "capture" else CHOICES
    layers = [layer] if "capture" in kind else ()

    def call(served, pause):
        items = []
        for prompt in prompts:
            last_two = range(len(prompt) - 2, len(prompt))
            items.append(served.item(prompt, cases, choices, layers, last_two, site))
        finite = [True] * len(prompts)
        if overflows:
            items.append(served.item(prompts[0], [[OVERFLOW]], CHOICES))
            finite.append(False)
        outputs = compute(served.engine, items, pause, nothing_follows).outputs
        assert [output.is_finite() for output in outputs] == finite
        return outputs[: len(prompts)]

    return call


@pytest.mark.parametrize(
    ("architecture", "compiler", "tokens"),
    [("llama", "cc", 4000), ("llama", "cc", 100), ("gemma2", "cc", 300), ("gemma2", "no-such-compiler", 150)],
)
def test_every_answer_of_a_random_history_equals_a_cold_servers(
    architecture, compiler, tokens, tiny_model, vectors, monkeypatch
):
    monkeypatch.setenv("CC", compiler)
    folder = tiny_model(architecture)
    budget = tokens * TOKEN_BYTES
    warm = InProcess(folder, vectors, kv_cache_bytes=budget, prefix_cache_bytes=budget * 3 // 4)
    cold = InProcess(folder, vectors, prefix_cache_bytes=0)
    poison_unused_slots(warm, monkeypatch)
    cache = pool_of(warm).cache
    rng = np.random.default_rng(tokens)
    recent_steers = [[]]
    cancelled = 0
    stepper = Stepper(warm.engine, prefill_tokens=20)
    generations = []  # each with its caller
    overflowing = []  # callers

    def start_a_generation():
        if rng.random() < 0.3:
            overflowing.append(stepper.start(warm.generation(random_prompt(rng), [OVERFLOW], 1)))
        else:
            generation = warm.generation(random_prompt(rng), recent_steers[-1], int(rng.choice([2, 4, 4, 45])))
            generations.append((generation, stepper.start(generation)))

    def pause():  # as the scheduler does: another batch runs, or the caller has gone
        roll = rng.random()
        if roll < 0.03:
            raise Cancelled
        if roll < 0.1:
            items = [warm.item(STEMS[0], [recent_steers[-1]], CHOICES)]
            assert_same_outputs(warm.run(items), cold.run(items))
        elif roll < 0.17:
            start_a_generation()
        elif roll < 0.7:
            stepper.step()
        assert cache.spare >= 0  # what was promised is there

    with closing(stepper):
        for number in range(1, 251):
            if rng.random() < 0.04:  # another vector under the same name
                warm.vectors = sl.Vectors({"a": rng.normal(size=(4, 64)), "b": vectors["b"]})
                cold.vectors = warm.vectors
            recent_steers = recent_steers[-6:]
            call = random_call(rng, recent_steers)
            try:
                assert_same_outputs(call(warm, pause), call(cold, lambda: None))
            except Cancelled:
                cancelled += 1
            assert cold.engine.cache_info().used_bytes == 0
            if number % 25 == 0:
                stepper.finish()
                assert warm.engine.cache_info().used_bytes <= budget * 3 // 4
                assert cache.spare == cache.capacity

    expected = cold.generate([generation for generation, _ in generations])
    for (_, caller), made in zip(generations, expected, strict=True):
        assert_same_tokens(caller.tokens, made)
    assert len(overflowing) > 5
    if tokens <= 100:
        assert any(caller.was_set_aside for _, caller in generations)
    assert not any(caller.tokens[0].finite for caller in overflowing)
    info = warm.engine.cache_info()
    assert cancelled > 5
    assert 0.2 < info.hit_tokens / info.queried_tokens < 1
    assert info.queried_tokens - info.hit_tokens > 3 * min(tokens, 300)  # so the small pools were refilled many times


def test_a_new_steer_on_the_same_prompts_computes_only_its_own_rows(tiny_model, vectors):
    served = InProcess(tiny_model(), vectors)
    served.run([served.item(stem, [[sl.Steer("a", [2], positions="last")]], CHOICES[:1]) for stem in STEMS])
    assert served.work > 2 * 23
    served.run([served.item(stem, [[sl.Steer("b", [1], positions="last")]], CHOICES[:1]) for stem in STEMS])
    assert served.work == 2 * 2 / 4  # one token of each prompt, through two of the four layers


def test_the_least_recently_used_go_first(tiny_model, vectors):
    served = InProcess(tiny_model(), vectors, prefix_cache_bytes=100 * TOKEN_BYTES)  # two prompts, with their states

    def is_found(prompt):
        served.run([served.item(prompt, choices=CHOICES[:1])])
        return served.work == 0

    first, second = STEMS
    third = first[::-1]
    assert not is_found(first)
    assert not is_found(second)
    assert is_found(first)
    assert not is_found(third)
    assert is_found(first)
    assert not is_found(second)


def test_generations_of_one_prompt_compute_it_once_up_to_their_steers(tiny_model, vectors, reference):
    served = InProcess(tiny_model(), vectors, prefix_cache_bytes=0)
    cases = [[sl.Steer("a", [1], alpha=alpha, positions="answer")] for alpha in range(1, 9)]
    made = served.generate([served.generation(STEMS[0], steers, 5) for steers in cases])
    assert served.work <= 23 + 8 * 5
    for steers, tokens in zip(cases, made, strict=True):
        assert_greedy(reference, STEMS[0], steers, vectors, tokens)


@pytest.mark.parametrize("architecture", ["llama", "falcon"])
def test_generations_wait_for_room_and_only_one_that_can_never_fit_is_refused(architecture, tiny_model, vectors):
    roomy = InProcess(tiny_model(architecture), vectors, kv_cache_bytes=1 << 24)
    cramped = InProcess(tiny_model(architecture), vectors, kv_cache_bytes=1 << 17)
    prompts = np.random.default_rng(1).integers(2, 300, (12, 30)).tolist()
    generations = [roomy.generation(prompt, temperature=1, seed=7) for prompt in prompts]
    for tokens, expected in zip(cramped.generate(generations), roomy.generate(generations), strict=True):
        assert_same_tokens(tokens, expected)
    with pytest.raises(sl.SteerlineError, match="--kv-cache-bytes"):
        cramped.generate([cramped.generation(prompts[0], count=900)])


def test_a_generation_that_nobody_reads_is_set_aside_for_another_and_goes_on_later(tiny_model, vectors, reference):
    served = InProcess(tiny_model(), vectors, limits=Limits(result_bytes=1 << 20), kv_cache_bytes=100 * TOKEN_BYTES)

    async def work(scheduler):
        unread, other = (scheduler.generate(served.generation(stem, count=60), Usage()) for stem in STEMS)
        async with aclosing(unread), aclosing(other):
            first = await anext(unread)
            others = await asyncio.wait_for(collected(other), 60)  # the pool cannot hold both
            return [first, *await collected(unread)], others

    for stem, tokens in zip(STEMS, served.scheduled(work), strict=True):
        assert len(tokens) == 60
        assert_greedy(reference, stem, [], vectors, tokens)


def test_memory_and_work_are_the_sum_of_the_parts(tiny_model, vectors):
    prompts = [*np.arange(2, 126).reshape(31, 4).tolist(), [300] * 900]
    slots = sum(len(prompt) + 11 for prompt in prompts)
    served = InProcess(tiny_model(), vectors, kv_cache_bytes=slots * TOKEN_BYTES)

    async def work(scheduler):  # all 32 hold their room at once, or the first tokens would never come
        streams = [
            scheduler.generate(served.generation(prompt), usage) for prompt, usage in zip(prompts, usages, strict=True)
        ]
        await asyncio.gather(*map(anext, streams))
        return [[token async for token in stream] for stream in streams]

    usages = [Usage() for _ in prompts]
    assert set(map(len, served.scheduled(work))) == {11}
    assert sum(usage.computed_tokens for usage in usages) <= slots


def test_a_server_shows_its_budget_and_hits_and_a_vector_replaced_under_its_name_is_no_hit(server, client, reference):
    prompt = np.random.default_rng(5).integers(2, 300, 40).tolist()
    steers = [sl.Steer("v", [0])]
    hits = [client.info().cache["hit_tokens"]]
    for seed in (0, 0, 1):
        vectors = sl.Vectors({"v": np.random.default_rng(seed).normal(size=(4, 64))})
        [row] = client.score([prompt], ["1", "2"], steers=steers, vectors=vectors).to_dicts()
        assert_scores_equal(row, reference.logprobs(prompt, ["1", "2"], steers, vectors))
        hits.append(client.info().cache["hit_tokens"])
    cache = client.info().cache
    first_call, same_again, _ = np.diff(hits)
    assert first_call <= 1
    assert same_again >= 39
    assert 0 < cache["used_bytes"] <= cache["prefix_cache_bytes"] <= cache["kv_cache_bytes"]
    assert metric(server, "prefix_cache_hit_tokens_total") == cache["hit_tokens"]
    assert metric(server, "kv_cache_bytes") == cache["kv_cache_bytes"]


def test_flags_set_the_budgets_and_0_turns_the_prefix_cache_off(tiny_model):
    flags = "--kv-cache-bytes", 1 << 20, "--prefix-cache-bytes", 0
    with forked_client(tiny_model(), *flags) as client:
        for _ in range(2):
            client.score(STEMS, ["1", "2"])
        assert client.info().cache == dict.fromkeys(client.info().cache, 0) | {"kv_cache_bytes": 1 << 20}
