"""The plain path shares prefixes and advances generations together, on each model whose cache allows that."""

import functools
from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

import steerline as sl
from conformance.half_precision import assert_as_close_as_transformers
from steerline_data.sites import Site
from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.generation import MonitorDirection, SampledToken
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.readouts.states import StateValues
from steerline_server.engines.torch.models.architectures import CannotShare
from steerline_server.engines.torch.plain import batching, cached_model, caches, prefixes, sharing
from steerline_server.scheduling.sweeps import case_runs
from support import tiny
from support.in_process import InProcess, assert_greedy, reference_logprobs
from support.reference import Reference, assert_states_equal
from support.stepping import Stepper

MODELS = ["qwen3_5", "gemma4", "llama4", "deepseek_v3", "lfm2", "mamba"]
RECURRENT = ["qwen3_5", "lfm2", "mamba"]
TOKENS = np.random.default_rng(0).integers(2, 300, 200).tolist()
PROMPTS = [TOKENS[:45], TOKENS[50:88]]  # several windows long
ONE_TOKEN_CHOICES = [[9], [10]]
LAST_TOKEN_CASES = [[], *([sl.Steer("a", [layer], alpha=0.5, positions="last")] for layer in range(tiny.LAYERS))]
LATE_CASES = [
    [],
    [sl.Steer("a", [0], alpha=0.5, positions="-6:")],
    [sl.Steer("b", [0, 2], op="clamp", alpha=2, positions="answer")],
    [sl.Steer("a", [1], alpha=-0.5, positions="-6")],
]


def refuse_to_share(model):
    raise CannotShare("the test wants the plain path")


@pytest.fixture(scope="module")
def start(tiny_model, vectors):
    """`start(name)` is a new engine on the plain path."""

    def make(name, dtype="float32", **budgets):
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr("steerline_server.engines.torch.start.family_of", refuse_to_share)
            served = InProcess(tiny_model(name), vectors, dtype, **budgets)
        assert served.info.path == "plain"
        return served

    return make


@pytest.fixture(scope="module")
def engine(start):
    return functools.cache(start)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return functools.cache(lambda name: Reference(tiny_model(name)))


def assert_scores_equal(served, reference, prompts, cases, choices):
    outputs = served.run([served.item(prompt, cases, choices) for prompt in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = [reference_logprobs(reference, prompt, choices, steers, served.vectors) for steers in cases]
        np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs, expected, atol=1e-3, rtol=0)


@torch.inference_mode()
def goes_on_by_several_tokens(model):
    """Asks transformers alone about a Mamba, whose scan starts from zeros in some releases."""
    ids = torch.tensor([TOKENS[:12]])
    start = model(ids[:, :6], use_cache=True)
    name = next(name for name in start if name != "logits")  # of its cache, which depends on the release too
    return torch.allclose(model(ids[:, 6:], **{name: start[name]}).logits, model(ids).logits[:, 6:], atol=1e-4)


@contextmanager
def passes_with_a_cache(served):
    """Yields a list that gets the shape [texts, tokens] of each pass that uses a cache."""
    shapes = []

    def note(model, args, named):
        if named["use_cache"]:
            shapes.append(tuple(named["input_ids"].shape))

    with served.engine._path._model.model.register_forward_pre_hook(note, with_kwargs=True):
        yield shapes


@pytest.mark.parametrize("name", MODELS)
def test_a_last_token_sweep_runs_each_prompt_once(name, engine, reference):
    served = engine(name)
    assert_scores_equal(served, reference(name), PROMPTS, LAST_TOKEN_CASES, ONE_TOKEN_CHOICES)
    # The shorter prompt may be padded to the longer.
    assert served.work <= len(PROMPTS) * (len(PROMPTS[0]) - 1 + len(LAST_TOKEN_CASES))


@pytest.mark.parametrize("name", MODELS)
def test_steers_from_mid_prompt_and_choices_of_several_tokens_share_what_comes_before(name, engine, reference):
    served = engine(name)
    choices = [[9], [10, 11, 12], [13, 14]]
    assert_scores_equal(served, reference(name), PROMPTS, LATE_CASES, choices)
    unshared = len(LATE_CASES) * sum(2 * len(prompt) + 3 for prompt in PROMPTS)
    can_share = name != "mamba" or goes_on_by_several_tokens(reference(name).model)
    assert ("one token at a time" not in served.info.path_reason) == can_share
    assert (served.work < unshared / 3) == can_share


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_steered_prefix_is_shared_by_those_that_are_steered_alike(name, engine, reference):
    served = engine(name)
    background = sl.Steer("b", [1], alpha=1)
    cases = [[background, *steers] for steers in LAST_TOKEN_CASES] + LAST_TOKEN_CASES
    assert_scores_equal(served, reference(name), PROMPTS[:1], cases, ONE_TOKEN_CHOICES)
    assert served.work <= 2 * (len(PROMPTS[0]) - 1) + len(cases)


@pytest.mark.parametrize("name", ["qwen3_5", "llama4"])
def test_prompts_share_their_instruction_and_stop_at_the_layer_that_is_read(name, engine, reference):
    served = engine(name)
    prompts = [TOKENS[:40] + TOKENS[50 + 10 * number :][: 3 + number % 2] for number in range(8)]
    outputs = served.run([served.item(prompt, layers=[1], positions=[len(prompt) - 1]) for prompt in prompts])
    assert served.work == 40 + len(prompts) * 4 * 2 / tiny.LAYERS
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_states_equal(output.of(StateValues).values[:, 0], reference(name).states(prompt)[1, -1:])


@pytest.mark.parametrize("name", [*MODELS, "falcon"])
@pytest.mark.parametrize("positions", ["last", "all"])
def test_a_pass_starts_at_the_lowest_layer_that_it_steers(name, positions, engine, reference, monkeypatch):
    served = engine(name)
    monkeypatch.setattr(batching, "_MOST_CPU_COPIES", 2)
    monkeypatch.setattr(batching, "_PADDED_TOKENS", 2 * len(PROMPTS[0]))
    common = sl.Steer("b", [0, 1, 2], alpha=0.7, positions=positions)
    background = served.case([common])
    grid = [(3, 0.5), (1, 0.5), (3, -0.5), (0, 0.5), (2, 0.5)]
    steers = [sl.Steer("a", [layer], alpha=alpha, positions=positions) for layer, alpha in grid]
    cases = [background]
    for steer in steers:
        cases.append(tuple(sorted(background + served.case([steer]), key=lambda edit: edit.site.order)))
    [output] = served.run([Item(tuple(PROMPTS[0]), CaseList(cases), (Choices(((9,), (10,))),))])

    # Its three passes have the baseline and layer 0, layers 1 and 2, and layer 3 twice.
    passes_of_blocks = 3 * 4 if name == "gemma4" else 4 + 2 + 0  # Gemma 4's last blocks use the keys of its first
    fed = 1 if positions == "last" else len(PROMPTS[0])
    assert served.work == len(PROMPTS[0]) - fed + 2 * fed * passes_of_blocks / tiny.LAYERS
    for own, logprobs in zip([[], *([steer] for steer in steers)], output.of(ChoiceLogprobs).logprobs, strict=True):
        expected = reference_logprobs(reference(name), PROMPTS[0], ONE_TOKEN_CHOICES, [common, *own], served.vectors)
        np.testing.assert_allclose(logprobs, expected, atol=1e-3, rtol=0)


def test_longrope_shares_no_prefix_across_its_switch(engine, reference):
    served = engine("phi3-longrope")
    prompts = [TOKENS[:16], TOKENS[20:37], TOKENS[40:58], TOKENS[60:73]]  # its switch is at 16
    assert_scores_equal(served, reference("phi3-longrope"), prompts, LAST_TOKEN_CASES, [[9], [10, 11]])
    assert served.work < len(LAST_TOKEN_CASES) * 2 * sum(map(len, prompts)) / 2


@pytest.mark.parametrize("name", MODELS)
def test_the_comparison_fails_if_a_prefix_is_shared_past_a_steer(name, engine, reference, monkeypatch):
    monkeypatch.setattr(prefixes, "cover", lambda case, length: cover((), length))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_scores_equal(engine(name), reference(name), PROMPTS[:1], LATE_CASES, ONE_TOKEN_CHOICES)


@pytest.mark.parametrize("name", RECURRENT)
def test_the_comparison_fails_if_cases_get_one_state_in_place_of_copies(name, start, reference, monkeypatch):
    served = start(name, kv_cache_bytes=1)  # so each case has a pass of its own
    arguments = (served, reference(name), PROMPTS[:1], LAST_TOKEN_CASES, ONE_TOKEN_CHOICES)
    assert_scores_equal(*arguments)

    copy_layer = caches._copy_layer

    def copy_all_but_states(sources, rows, width):
        layer = copy_layer(sources, rows, width)
        for kind in caches.STATE_KINDS:
            if hasattr(layer, kind):
                setattr(layer, kind, getattr(sources[0], kind))
        return layer

    monkeypatch.setattr(caches, "_copy_layer", copy_all_but_states)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_scores_equal(*arguments)


def test_copies_keep_to_the_room_for_keys_and_values(start, reference):
    room = 600_000
    served = start("deepseek_v3", kv_cache_bytes=room)
    token_bytes = room // (served.engine.longest_generation - 1)
    with passes_with_a_cache(served) as shapes:
        assert_scores_equal(served, reference("deepseek_v3"), PROMPTS[:1], LAST_TOKEN_CASES, ONE_TOKEN_CHOICES)
    copies = [texts for texts, tokens in shapes if tokens == 1]
    assert 1 < max(copies) < len(LAST_TOKEN_CASES)
    assert max(copies) * len(PROMPTS[0]) * token_bytes <= room / 2


def test_the_scheduler_keeps_a_prompts_cases_together_if_they_share_it(engine):
    shared = engine("qwen3_5")
    item = shared.item(PROMPTS[0], LAST_TOKEN_CASES * 20, ONE_TOKEN_CHOICES)
    assert shared.engine.costs.of([item]).work == len(PROMPTS[0]) - 1 + len(item.cases)
    assert len(list(case_runs([item], shared.engine.costs, budget=512, most_bytes=1 << 30))) == 1
    assert len(list(case_runs([item], engine("minimax").engine.costs, budget=512, most_bytes=1 << 30))) > 1


@pytest.mark.parametrize("name", MODELS)
def test_generations_join_and_leave_each_with_its_own_steers_gates_and_monitors(name, engine, reference, vectors):
    served = engine(name)
    unit = vectors["b"][2] / np.linalg.norm(vectors["b"][2])
    monitors = [MonitorDirection(Site(2), unit.astype(np.float32))]
    gated = sl.Steer("a", [1], alpha=0.4, when={"vector": "b", "above": 0.0})
    # Each has a prompt, steers and a count of tokens. The longest ends first, and the last two come late.
    requests = [
        (TOKENS[:30], [sl.Steer("a", [1], alpha=0.3, scale="relative")], 4),
        (TOKENS[30:51], [gated], 12),
        (TOKENS[60:81], [sl.Steer("b", [1], op="clamp", alpha=2, positions="answer"), gated], 11),
        (TOKENS[90:91], [], 12),
        (TOKENS[100:113], [gated], 9),
        (TOKENS[120:160], [sl.Steer("b", [0], alpha=1, positions="3:9")], 3),
    ]
    generations = [served.generation(*request, monitors=monitors) for request in requests]
    with closing(Stepper(served.engine)) as stepper, passes_with_a_cache(served) as shapes:
        callers = [stepper.start(generation) for generation in generations[:4]]
        for late in generations[4:]:
            for _ in range(3):
                stepper.step()
            callers.append(stepper.start(late))
        stepper.finish()

    if name == "llama4":  # only the two of one length advance together
        assert max(texts for texts, _ in shapes) == 2
    else:
        assert len(shapes) <= stepper.steps + 3  # a pass for each step, and one for each late or very short prompt
    for (prompt, steers, count), caller in zip(requests, callers, strict=True):
        assert len(caller.tokens) == count
        assert_greedy(reference(name), prompt, steers, vectors, caller.tokens)
        text = prompt + [token.id for token in caller.tokens[:-1]]
        states = reference(name).run(text, len(prompt), steers, vectors).states[2]
        for position, token in enumerate(caller.tokens, len(prompt) - 1):
            assert token.readings == pytest.approx([states[position] @ unit], abs=1e-3)
            assert token.acted == [(position, number) in reference(name).acted for number in range(len(steers))]


def test_generations_share_a_prompt_and_each_draws_what_it_would_alone(engine):
    served = engine("qwen3_5")
    generations = []
    for seed in range(4):
        steer = sl.Steer("a", [seed], alpha=0.3, positions="answer")
        generations.append(served.generation(PROMPTS[0], [steer], 6, temperature=1.0, top_k=20 * seed, seed=seed))
    with closing(Stepper(served.engine)) as stepper, passes_with_a_cache(served) as shapes:
        callers = [stepper.start(generation) for generation in generations]
        stepper.finish()
    assert shapes == [(1, len(PROMPTS[0]) - 1)] + [(4, 1)] * 6
    for generation, caller in zip(generations, callers, strict=True):
        [alone] = served.generate([generation])
        assert [token.id for token in caller.tokens] == [token.id for token in alone]


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_generation_that_sits_out_some_steps_keeps_its_cache(name, engine, reference, vectors):
    served = engine(name)
    prompts = [TOKENS[:20], TOKENS[20:34], TOKENS[40:51]]
    streams = [served.engine.stream(served.generation(prompt)) for prompt in prompts]
    sampled = [[], [], []]
    for step, stepping in enumerate([(0, 1, 2), (1, 2), (0,), (0, 2), (1,), (0, 1, 2)]):
        texts = [(*prompts[number], *(token.id for token in sampled[number])) for number in stepping]
        items = [Item.decode_step(streams[number], text) for number, text in zip(stepping, texts, strict=True)]
        for number, output in zip(stepping, served.run(items), strict=True):
            sampled[number].append(output.of(SampledToken))
        assert step == 0 or served.work == len(stepping)
    for prompt, tokens in zip(prompts, sampled, strict=True):
        assert_greedy(reference(name), prompt, [], vectors, tokens)


@pytest.mark.parametrize("name", MODELS)
def test_the_trial_allows_in_half_precision_what_it_does_in_float32(name, engine):
    assert engine(name, "bfloat16").info.path_reason == engine(name).info.path_reason
    assert ("cannot be padded" in engine(name).info.path_reason) == (name == "llama4")
    assert ("every pass starts at the first" in engine(name).info.path_reason) == (name == "gemma4")


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_shared_work_in_bfloat16_is_as_close_to_float32_as_transformers_own(name, engine, reference, tiny_model):
    served = engine(name, "bfloat16")
    choices = [[token] for token in range(9, 29)]
    outputs = served.run([served.item(prompt, LATE_CASES, choices) for prompt in PROMPTS])
    assert served.work < len(LATE_CASES) * sum(map(len, PROMPTS)) / 2
    prompts = [TOKENS[100:120], TOKENS[120:137], TOKENS[140:151], TOKENS[160:165]]
    with closing(Stepper(served.engine)) as stepper, passes_with_a_cache(served) as shapes:
        callers = [stepper.start(served.generation(prompt, count=10)) for prompt in prompts]
        stepper.finish()
    assert shapes[-1] == (len(prompts), 1)

    def scores(model):
        passes = [model.run(prompt, len(prompt), steers, served.vectors) for prompt in PROMPTS for steers in LATE_CASES]
        return [one.logprobs[-1, np.ravel(choices)] for one in passes]

    def logprobs_of_the_generated(model):
        logprobs = []
        for prompt, caller in zip(prompts, callers, strict=True):
            ids = [token.id for token in caller.tokens]
            predictions = model.run(prompt + ids[:-1], len(prompt)).logprobs[len(prompt) - 1 :]
            logprobs.append(predictions[range(len(ids)), ids])
        return logprobs

    in_half = Reference(tiny_model(name), torch.bfloat16)
    scored = np.concatenate([output.of(ChoiceLogprobs).logprobs for output in outputs])
    assert_as_close_as_transformers(scored, scores(in_half), scores(reference(name)))
    generated = [[token.logprob for token in caller.tokens] for caller in callers]
    assert_as_close_as_transformers(generated, *map(logprobs_of_the_generated, (in_half, reference(name))))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
@torch.inference_mode()
def test_a_row_copied_from_a_wider_cache_equals_its_texts_own_cache_in_every_attribute(name, engine):
    """So a count of tokens that transformers adds or renames is noticed."""

    def numbers_of(layer):
        return {key: value for key, value in vars(layer).items() if isinstance(value, int | torch.Tensor)}

    model = engine(name).engine._path._model
    text = tuple(TOKENS[:5])
    padded = model.predict([tuple(TOKENS[20:32]), text]).cached
    copied = caches.copy_rows([caches.CachedRows(padded, [1])])
    for ours, own in zip(copied.cache.layers, model.predict([text]).cached.cache.layers, strict=True):
        torch.testing.assert_close(numbers_of(ours), numbers_of(own), atol=1e-4, rtol=0)


def test_a_cache_of_a_models_own_kind_is_not_copied(engine, reference):
    served = engine("minimax")
    assert "cannot be copied" in served.info.path_reason
    assert_scores_equal(served, reference("minimax"), PROMPTS[:1], LAST_TOKEN_CASES[:3], ONE_TOKEN_CHOICES)
    assert served.work == 3 * len(PROMPTS[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trial_finds_a_recurrent_state_that_several_tokens_ignore(dtype, start, reference, monkeypatch):
    scan = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def scan_from_zeros(*args, initial_state=None, **named):
        return scan(*args, **named)

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", scan_from_zeros)
    monkeypatch.setattr(sharing, "_COARSE_BLOCK_TOLERANCE", 1)  # as if rounding hid the state's share of each block
    served = start("qwen3_5", dtype)
    assert "one token at a time" in served.info.path_reason
    if dtype == "float32":
        cases = LATE_CASES + LAST_TOKEN_CASES
        assert_scores_equal(served, reference("qwen3_5"), PROMPTS[:1], cases, ONE_TOKEN_CHOICES)
        assert served.work < len(cases) * len(PROMPTS[0]) / 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trial_finds_a_recurrent_state_that_takes_in_padding(dtype, start, monkeypatch):
    monkeypatch.setattr(modeling_qwen3_5, "apply_mask_to_padding_states", lambda states, mask: states)
    assert "cannot be padded" in start("qwen3_5", dtype).info.path_reason


def test_the_trial_takes_no_overflow_in_float16_for_the_use_of_a_state(start, monkeypatch):
    scan = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def scan_from_zero_times_the_state(*args, initial_state=None, **named):
        if initial_state is not None:
            initial_state = (100 * initial_state.half()) * 0  # NaN, if it has overflowed
        return scan(*args, initial_state=initial_state, **named)

    assert "one token at a time" not in start("qwen3_5", "float16").info.path_reason
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", scan_from_zero_times_the_state)
    monkeypatch.setattr(sharing, "_COARSE_BLOCK_TOLERANCE", 1)
    assert "one token at a time" in start("qwen3_5", "float16").info.path_reason


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trial_finds_a_first_pass_that_attends_to_its_padding(dtype, start, monkeypatch):
    inputs = cached_model.CachedModel._inputs_from_the_start

    def without_the_mask(model, texts):
        return inputs(model, texts) | {"attention_mask": None}

    monkeypatch.setattr(cached_model.CachedModel, "_inputs_from_the_start", without_the_mask)
    assert "cannot be padded" in start("falcon", dtype).info.path_reason


def test_llama_4_is_padded_only_until_its_temperature_rises_which_is_past_the_trial(tmp_path, vectors, monkeypatch):
    tiny.save("llama4", tmp_path, floor_scale=24)
    monkeypatch.setattr("steerline_server.engines.torch.start.family_of", refuse_to_share)
    served = InProcess(tmp_path, vectors)
    prompts = [TOKENS[:20], TOKENS[20:33]]
    with closing(Stepper(served.engine)) as stepper, passes_with_a_cache(served) as shapes:
        callers = [stepper.start(served.generation(prompt, count=8)) for prompt in prompts]
        stepper.finish()
    assert shapes == [(2, 20)] + [(2, 1)] * 3 + [(1, 1)] * 8
    for prompt, caller in zip(prompts, callers, strict=True):
        assert_greedy(Reference(tmp_path), prompt, [], vectors, caller.tokens)
