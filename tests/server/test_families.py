"""Each family against the reference, on a tiny model whose settings make its peculiarities matter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import steerline as sl
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.readouts.states import StateValues
from steerline_server.engines.torch.kernels import onednn
from steerline_server.engines.torch.models.architectures import FAMILIES, Family
from steerline_server.engines.torch.readouts import head
from support import tiny
from support.in_process import InProcess, assert_greedy, reference_logprobs
from support.peculiarities import IGNORED, reference_that_ignores
from support.reference import Reference, assert_states_equal

STEM = np.random.default_rng(0).integers(2, 300, 30).tolist()
PROMPTS = [STEM, [*STEM[:17], 5, 6, 7], STEM[3:6]]
CHOICES = [[9], [10, 11, 12], [10, 13]]
GENERATED = 12  # tokens in a generation, which is more than the tiny models' sliding window
CASES = [
    [],
    [sl.Steer("a", [1], alpha=0.3, scale="relative")],
    [sl.Steer("b", [0, 2], op="clamp", alpha=2, positions="answer")],
]


def scores_and_states(served):
    """Runs one batch. Returns each prompt's logprobs under every case, and then its states under the first steer."""
    scored = [served.item(prompt, CASES, CHOICES) for prompt in PROMPTS]
    captured = [served.item(prompt, [CASES[1]], layers=range(tiny.LAYERS)) for prompt in PROMPTS]
    outputs = served.run(scored + captured)
    logprobs = [output.of(ChoiceLogprobs).logprobs for output in outputs[: len(scored)]]
    states = [output.of(StateValues).values for output in outputs[len(scored) :]]
    return logprobs, states


def assert_results_equal(results, reference, vectors):
    """Compares what `scores_and_states` returned with a reference."""
    for prompt, logprobs, states in zip(PROMPTS, *results, strict=True):
        expected = [reference_logprobs(reference, prompt, CHOICES, steers, vectors) for steers in CASES]
        np.testing.assert_allclose(logprobs, expected, atol=1e-3, rtol=0)
        assert_states_equal(states, reference.states(prompt, CASES[1], vectors).swapaxes(0, 1))


def assert_scores_and_states_equal(served, reference):
    assert_results_equal(scores_and_states(served), reference, served.vectors)


def assert_generations_equal(served, reference):
    requests = [(prompt, steers) for prompt in PROMPTS for steers in CASES]
    generated = served.generate([served.generation(prompt, steers, GENERATED) for prompt, steers in requests])
    for (prompt, steers), tokens in zip(requests, generated, strict=True):
        assert_greedy(reference, prompt, steers, served.vectors, tokens)


def test_every_family_in_the_table_is_tested():
    assert {tiny.config(name).model_type for name in IGNORED} == FAMILIES.keys()
    assert len(FAMILIES) >= 25


@pytest.mark.parametrize("name", IGNORED)
def test_a_family_shares_work_and_equals_the_reference_but_not_one_that_ignores_its_peculiarity(
    name, tiny_model, vectors
):
    served = InProcess(tiny_model(name), vectors)
    reference = Reference(tiny_model(name))
    assert (served.info.path, served.info.path_reason) == ("shared", "")
    assert_generations_equal(served, reference)
    assert_scores_and_states_equal(served, reference)
    # The controls are held against a cold engine, whose own attention has computed every state: no cache has.
    cold = scores_and_states(InProcess(tiny_model(name), vectors))
    assert_results_equal(cold, reference, vectors)
    for ignored in IGNORED[name]:
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            assert_results_equal(cold, reference_that_ignores(tiny_model(name), ignored), vectors)


@pytest.mark.parametrize("name", IGNORED)
def test_a_family_shares_work_in_bfloat16_too(name, tiny_model, vectors):
    assert InProcess(tiny_model(name), vectors, "bfloat16").info.path_reason == ""


@pytest.mark.parametrize(
    "name", ["llama", "qwen2", "qwen3", "smollm3", "gemma3", "gemma2", "gpt2", "gpt_oss", "gpt_bigcode", "deepseek_v3"]
)
def test_the_operations_that_a_gpu_uses_equal_the_reference(name, tiny_model, vectors, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(onednn, "supports", lambda *_: False)
    served = InProcess(tiny_model(name), vectors)
    reference = Reference(tiny_model(name))
    attention = "triton-attention" if torch.cuda.is_available() else "torch-attention"
    assert (served.info.kernels, served.info.path_reason) == (("torch-linear", attention), "")
    assert InProcess(tiny_model(name), vectors, "bfloat16").info.path_reason == ""
    assert_generations_equal(served, reference)
    assert_scores_and_states_equal(served, reference)


@pytest.mark.parametrize(
    ("name", "entry", "reason"),
    [
        ("granite", replace(FAMILIES["granite"], embed=Family().embed), "its embedding does something"),
        ("gemma2", Family(), "its head does something"),
        ("glm4", Family(rotary="none"), "its blocks do not run on our attention"),
        ("exaone4", Family(llama_parts=True), "its block 1 does something"),
        ("llama4", Family(), "neither causal nor a causal sliding window"),
    ],
)
def test_a_model_that_its_entry_does_not_describe_takes_the_plain_path_and_says_why(
    name, entry, reason, tiny_model, vectors, monkeypatch
):
    monkeypatch.setitem(FAMILIES, tiny.config(name).model_type, entry)
    served = InProcess(tiny_model(name), vectors)
    assert served.info.path == "plain"
    assert reason in served.info.path_reason
    assert_scores_and_states_equal(served, Reference(tiny_model(name)))


def test_a_setting_that_we_do_not_understand_takes_the_plain_path(tmp_path, tiny_model, vectors):
    tiny.save("gemma3", tmp_path, use_bidirectional_attention=True)
    assert "neither causal" in InProcess(tmp_path, vectors).info.path_reason
    assert "'longrope'" in InProcess(tiny_model("phi3-longrope"), vectors).info.path_reason


OWN_CACHES = ["bloom", "llama4", "gemma4", "lfm2", "minimax", "mamba", "jamba", "qwen3_next", "qwen3_5"]


@pytest.mark.parametrize("name", OWN_CACHES)
def test_any_other_model_generates_with_its_own_cache_and_as_if_alone(name, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    reference = Reference(tiny_model(name))
    assert "is not among the families" in served.info.path_reason
    assert_generations_equal(served, reference)
    # Each token is computed once, except for the last of a generation, which never is.
    assert served.work == sum(len(prompt) + GENERATED - 1 for prompt in PROMPTS) * len(CASES)
    assert_scores_and_states_equal(served, reference)


def test_longrope_scores_each_choice_as_if_alone_and_generates_across_its_switch(tiny_model, vectors):
    folder = tiny_model("phi3-longrope")
    served = InProcess(folder, vectors)
    reference = Reference(folder)
    prompt = STEM[:14]
    short_choices = [[9], [10, 11]]
    long_choice = [10, 12, 13, 14, 15, 16]  # which takes the text past the switch
    for choices in ([*short_choices, long_choice], [long_choice]):
        [output] = served.run([served.item(prompt, choices=choices, layers=[3])])
        expected = reference_logprobs(reference, prompt, choices, [], vectors)
        np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs[0], expected, atol=1e-3, rtol=0)
        assert_states_equal(output.of(StateValues).values[:, 0], reference.states(prompt)[3])

    # The frequencies depend on the text's length, so each token needs its own pass of the reference.
    [tokens] = served.generate([served.generation(prompt, count=6)])
    assert len(tokens) == 6
    text = list(prompt)
    for token in tokens:
        assert_greedy(reference, text, [], vectors, [token])
        text.append(token.id)


def test_the_plain_path_runs_the_blocks_once_however_many_parts_the_heads_work_has(tiny_model, vectors, monkeypatch):
    served = InProcess(tiny_model("falcon"), vectors)
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", 2 * tiny.VOCABULARY)  # so each state is a part of its own
    passes = []
    with register_module_forward_hook(lambda module, *_: passes.append(type(module).__name__)):
        served.run([served.item(STEM, CASES, [[9], [10]])])
    assert passes.count("FalconForCausalLM") >= len(CASES)
    assert passes.count("FalconMLP") == tiny.LAYERS


def test_float32_is_never_left_to_tf32(tiny_model, vectors):
    torch.set_float32_matmul_precision("high")  # as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE does
    InProcess(tiny_model(), vectors)
    assert not torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cudnn.allow_tf32
