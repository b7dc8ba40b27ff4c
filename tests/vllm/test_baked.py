"""Baked checkpoints in stock vLLM, with our plugin off, against the reference's hooks on the source."""

import numpy as np
import pytest
from offline import engine, generate, random_ids

import steerline as sl
from support import tiny
from support.reference import Reference

ABLATION = [
    sl.Steer("a", layers, op="project_out", from_layer=0, site=site)
    for site, layers in {"resid_pre": [0], "attn_out": "all", "mlp_out": "all"}.items()
]
ADDITIONS = [sl.Steer("b", [1, 3], alpha=2), sl.Steer("b", [2], site="attn_out")]
ZEROED_HEAD = [sl.Steer(None, [1], op="zero", site="heads", heads=[1])]
EVERYTHING = ABLATION + ADDITIONS + ZEROED_HEAD


@pytest.mark.parametrize(
    ("family", "steers"),
    [
        ("llama", EVERYTHING),
        pytest.param("granite", EVERYTHING, marks=pytest.mark.not_in_ci),
        pytest.param("smollm3", EVERYTHING, marks=pytest.mark.not_in_ci),
        pytest.param("gpt2", EVERYTHING, marks=pytest.mark.not_in_ci),
        pytest.param("qwen3", ABLATION + ZEROED_HEAD, marks=pytest.mark.not_in_ci),
        pytest.param("gemma", ABLATION + ZEROED_HEAD, marks=pytest.mark.not_in_ci),
    ],
)
def test_vllm_loads_new_biases_and_a_head_that_was_tied(family, steers, vectors, tmp_path):
    source = tmp_path / "source"
    for_vllm = {"scale_attn_by_inverse_layer_idx": False} if family == "gpt2" else {"head_dim": 32}
    tiny.save(family, source, tie_word_embeddings=True, num_attention_heads=2, **for_vllm)
    prompt = random_ids(20, seed=0)
    # This comes first, since vLLM changes the class of a model that it runs on transformers' code.
    expected = Reference(source).run(prompt, len(prompt), steers, vectors).logprobs[-1]

    baked = sl.bake(source, steers, vectors=vectors, prompts=["the cat sat"], out=tmp_path / "baked")
    with engine(baked.path) as llm:
        [output] = generate(llm, [(prompt, [])], count=1)
    [likeliest] = output.outputs[0].logprobs
    logprobs = [candidate.logprob for candidate in likeliest.values()]
    np.testing.assert_allclose(logprobs, expected[list(likeliest)], atol=1e-3, rtol=0)
