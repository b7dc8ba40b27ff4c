"""A long generation gives up what a sliding window has passed, and no number changes."""

import asyncio
from contextlib import aclosing

import pytest

import steerline as sl
from steerline_server.engines.cache.kv_cache import KVCache
from steerline_server.limits import Limits
from steerline_server.scheduling.chunks import Usage
from support import tiny
from support.in_process import InProcess, assert_greedy
from support.pools import (
    FULL,
    ONE_IN_FOUR_IS_FULL,
    SLIDING,
    STEMS,
    TOKEN_BYTES,
    collected,
)
from support.reference import Reference

COUNT = 90  # tokens to generate
STEERS = [sl.Steer("a", [1], alpha=0.3, scale="relative")]
# The layers, and the slots for 24 + 89 tokens: 24 + 8 stay whole, 10 are in the window, and 71 are passed.
MODELS = {
    "every layer slides": ([SLIDING] * 4, 42),
    "one in four is full": (ONE_IN_FOUR_IS_FULL, 42 + 18),
    "two in five are full": ([SLIDING, FULL, FULL, SLIDING, SLIDING], 42 + 36),
    "too many are full for packing to gain": ([FULL, FULL, SLIDING, FULL], 113),
}


def served_and_reference(layer_types, folder, vectors, **settings):
    tiny.save("gemma3", folder, layer_types=layer_types, num_hidden_layers=len(layer_types))
    one_layer_vectors = sl.Vectors({"a": {1: vectors["a"][1]}})
    return InProcess(folder, one_layer_vectors, **settings), Reference(folder)


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
@pytest.mark.parametrize("model", MODELS)
def test_a_generation_holds_what_it_was_promised_and_equals_the_reference(
    model, compiler, tmp_path, vectors, monkeypatch
):
    monkeypatch.setenv("CC", compiler)
    layer_types, slots = MODELS[model]
    served, reference = served_and_reference(layer_types, tmp_path, vectors, prefix_cache_bytes=0)

    take = KVCache.take
    used = []  # after each taking of slots
    used_or_promised = []

    def watched(cache, count):
        assert cache.promised >= count
        used.append(cache.used + count)
        used_or_promised.append(cache.used + cache.promised)
        return take(cache, count)

    monkeypatch.setattr(KVCache, "take", watched)
    [tokens] = served.generate([served.generation(STEMS[0], STEERS, COUNT)])
    assert_greedy(reference, STEMS[0], STEERS, served.vectors, tokens)
    assert max(used) == slots
    assert used_or_promised[-1] == slots

    # Twins write the same text, a next turn follows it, and none may find a packed token.
    served = InProcess(tmp_path, served.vectors)
    served.generate([served.generation(STEMS[0], STEERS, COUNT)])
    asked = [STEMS[0], STEMS[0], STEMS[1], STEMS[0] + [token.id for token in tokens[:60]]]
    generations = [served.generation(prompt, STEERS, 50) for prompt in asked]
    for prompt, made in zip(asked, served.generate(generations), strict=True):
        assert_greedy(reference, prompt, STEERS, served.vectors, made)


def test_one_that_is_set_aside_after_packing_goes_on_rightly_and_leaves_nothing(tmp_path, vectors):
    budgets = {"kv_cache_bytes": 115 * TOKEN_BYTES, "prefix_cache_bytes": 0}
    served, reference = served_and_reference(
        ONE_IN_FOUR_IS_FULL, tmp_path, vectors, limits=Limits(result_bytes=1 << 20), **budgets
    )

    generations = [served.generation(STEMS[0], count=COUNT), served.generation(STEMS[1] * 3, count=40)]

    async def work(scheduler):
        slow, other = (scheduler.generate(generation, Usage()) for generation in generations)
        async with aclosing(slow), aclosing(other):
            first = [await anext(slow) for _ in range(30)]
            others = await asyncio.wait_for(collected(other), 60)  # the pool cannot hold both
            assert served.engine.cache_info().used_bytes == 0
            return first + await collected(slow), others

    for generation, tokens in zip(generations, served.scheduled(work), strict=True):
        assert len(tokens) == generation.max_tokens
        assert_greedy(reference, generation.prompt, [], served.vectors, tokens)
    assert served.engine.cache_info().used_bytes == 0
