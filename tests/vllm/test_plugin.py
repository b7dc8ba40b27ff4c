"""The plugin in stock vLLM's `LLM`. The Makefile runs this once for each model runner."""

import json
import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from offline import assert_equals_reference, engine, generate, params, preemptions, random_ids
from running import BLOCK, MAX_EFFECTS
from vllm.exceptions import VLLMValidationError

import steerline as sl
from conformance.scores import OPERATORS, POSITIONS
from conformance.sites import SITES
from support.reference import Reference

STRONG = sl.Steer("a", [0], alpha=0.5, scale="relative")
GATED = sl.Steer("a", [1, 2], alpha=0.5, scale="relative", when={"vector": "b", "above": 0})


@pytest.fixture(scope="module", params=["llama", "qwen2", "gemma3"])
def stock(request, tiny_model, vectors, tmp_path_factory):
    file = tmp_path_factory.mktemp("vectors") / "set.safetensors"
    vectors.save(file)
    model = tiny_model(request.param)
    with engine(model, {"vectors": [file], "sites": SITES, "max_effects": MAX_EFFECTS}) as llm:
        [worker] = llm.collective_rpc(lambda worker: worker)
        assert worker.use_v2_model_runner == (os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1")
        check = partial(assert_equals_reference, Reference(model), vectors)

        def run(requests, count=4):
            outputs = generate(llm, requests, count)
            for (_, steers), output in zip(requests, outputs, strict=True):
                check(steers, output)
            return outputs

        yield SimpleNamespace(llm=llm, worker=worker, run=run, check=check)


def test_a_batch_with_a_steer_for_each_request_equals_the_reference_under_chunked_prefill(stock):
    stacks = [
        [sl.Steer("a", [1], op=op, scale=scale, alpha=0.7, positions=positions)]
        for op, scale in OPERATORS
        for positions in POSITIONS
    ]
    stacks += [[], [GATED], [STRONG, replace(STRONG, op="clamp", keep_norm=True), replace(GATED, layers="all")]]
    lengths = [6 + 37 * index % 70 for index in range(len(stacks))]  # scattered from 6 to 75
    stock.run([(random_ids(length, seed=0), steers) for length, steers in zip(lengths, stacks, strict=True)])


@pytest.mark.parametrize("order", [([STRONG], []), ([], [STRONG]), ([STRONG], [replace(STRONG, alpha=0.4)])])
def test_the_cache_serves_a_prompt_again_only_under_the_same_steering(stock, order):
    stock.llm.reset_prefix_cache()
    prompt = random_ids(3 * BLOCK + 5, seed=1)
    cached = [stock.run([(prompt, steers)], count=2)[0].num_cached_tokens for steers in order * 2]
    assert cached == [0, 0, 3 * BLOCK, 3 * BLOCK]


@pytest.mark.parametrize("positions", ["last", "answer", "prompt", "-20:"])
def test_the_cache_keeps_prompts_of_different_lengths_apart_where_positions_depend_on_it(stock, positions):
    steers = [replace(STRONG, positions=positions)]
    [turn] = stock.run([(random_ids(2 * BLOCK - 3, seed=2), steers)], count=6)
    stock.run([([*turn.prompt_token_ids, *turn.outputs[0].token_ids], steers)], count=1)


def test_a_caller_s_own_salt_still_keeps_requests_apart(stock):
    prompt = {"prompt_token_ids": random_ids(BLOCK + 5, seed=3)}
    runs = [stock.llm.generate(prompt | {"cache_salt": salt}, params({"steers": [STRONG]}, 1)) for salt in "xyx"]
    assert [output.num_cached_tokens for [output] in runs] == [0, 0, BLOCK]


def test_preempted_requests_equal_the_reference(stock):
    before = preemptions(stock.llm)
    # Each request needs one more block after a few tokens, and the cache has none left for some.
    stacks = [[replace(GATED, positions=positions)] for positions in (POSITIONS * 2)[:12]]
    stock.run([(random_ids(2 * BLOCK - 8, seed), steers) for seed, steers in enumerate(stacks)], count=24)
    assert preemptions(stock.llm) > before


def test_more_effects_than_the_table_holds_wait_their_turn(stock):
    stacks = [[sl.Steer("a", "all", alpha=0.01 * (4 * index + depth)) for depth in range(4)] for index in range(5)]
    assert 4 * 4 * len(stacks) > 2 * MAX_EFFECTS
    stock.run([(random_ids(5, seed=4), steers) for steers in stacks])


def test_a_request_that_overflows_harms_neither_its_neighbours_nor_those_that_get_its_blocks(stock):
    wild = [sl.Steer("a", [0], alpha=3e37)]
    requests = [(random_ids(2 * BLOCK + 9, seed), wild if seed else [STRONG]) for seed in range(12)]
    finite, *spoilt = generate(stock.llm, requests)
    stock.check([STRONG], finite)
    assert not any(np.isfinite(output.outputs[0].cumulative_logprob) for output in spoilt)
    stock.run([(random_ids(3 + 5 * seed, seed), []) for seed in range(12)])


def test_nothing_is_left_of_requests_that_end_or_are_aborted(stock):
    core = stock.llm.llm_engine
    name = core.add_request("doomed", {"prompt_token_ids": [5, 6]}, params({"steers": [STRONG]}, count=500))
    core.step()
    assert list(stock.worker.steerline.edits) == [name]
    core.abort_request(["doomed"])
    stock.run([([5, 6], [GATED])])
    stock.run([([5, 6], [])])
    assert not stock.worker.steerline.edits


def test_a_spec_may_be_json_objects_or_our_own_types_with_inline_vectors(stock, vectors):
    steer = {"vector": "mine", "layers": [2], "alpha": 0.5}
    row = vectors["a"][2]
    specs = [
        {"steers": [steer], "vectors": {"mine": vectors["a"].tolist()}},
        json.dumps({"steers": [steer], "vectors": {"mine": {2: row.tolist()}}}),
        {"steers": [sl.Steer(**steer)], "vectors": sl.Vectors({"mine": {2: row}})},
    ]
    for spec in specs:
        given = params(spec, count=2, skip_clone=True)
        stock.check([sl.Steer("a", [2], alpha=0.5)], *stock.llm.generate({"prompt_token_ids": [5, 6, 7]}, given))
        assert given.extra_args["steerline"] is spec


def test_a_bad_spec_is_refused_by_name_and_the_engine_goes_on(stock):
    steer = {"vector": "a", "layers": [1]}
    zero = {"layers": [1], "site": "heads", "op": "zero"}
    stream_sites = [site for site in SITES if site != "heads"]
    distinct = [
        {"vector": vector, "layers": "all", "site": site, "alpha": 1 + number}
        for number, site in enumerate(stream_sites)
        for vector in "ab"
    ]
    for spec, message in [
        ("{", "not JSON"),
        (b"\x80", "it must be"),
        ([steer], "it must be"),
        ({"steers": [steer], "vector": {}}, "no field 'vector'"),
        ({"steers": [steer | {"alhpa": 2}]}, "steer 0: .* no field 'alhpa'"),
        ({"steers": [steer | {"vector": "c"}]}, "'c' is unknown"),
        ({"steers": [steer | {"layers": [4]}]}, "layer 4 is out of range"),
        ({"steers": [steer, steer | {"positions": "3"}]}, "steer 1: position 3 is out of range"),
        ({"steers": [steer | {"alpha": float("nan")}]}, "finite"),
        ({"steers": [steer] * 5}, "limit is 4"),
        ({"steers": [zero | {"heads": [0]}] * 3 + [zero] * 2}, "heads at layer 1 has more than 4 steers"),
        ({"steers": [zero | {"heads": [0]}] * 5}, "head 0 of heads at layer 1 has 5 steers"),
        ({"steers": [steer] * 3 + [steer | {"vector": ["a", "b"], "op": "project_out"}]}, "a subspace counts once"),
        ({"steers": [steer | {"site": "k"}]}, "has no site 'k'"),
        ({"steers": distinct}, f"40 distinct effects, .* the limit is {MAX_EFFECTS}"),
        ({"steers": [steer], "vectors": "set.safetensors"}, "named when the server starts"),
        ({"steers": [steer], "vectors": {"c": "set.safetensors"}}, "named when the server starts"),
        ({"steers": [steer], "vectors": {"c": {"1": [1.0] * 63}}}, "another model"),
        ({"steers": [steer], "vectors": {"c": {"99999999": [1.0] * 64}}}, "out of range"),
        ({"steers": [steer], "vectors": {"a": {"1": [1.0] * 64}}}, "two vector sets"),
    ]:
        with pytest.raises(VLLMValidationError, match=message):
            stock.llm.generate({"prompt_token_ids": [5, 6, 7]}, params(spec))
    stock.run([([5, 6, 7], [STRONG])])
