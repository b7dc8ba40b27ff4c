"""Baked checkpoints in stock vLLM, with our plugin off, against the reference's hooks on the source."""

import pytest
from offline import assert_equals_reference, engine, generate, random_ids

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
    sizes = {"num_attention_heads": 2} if family == "gpt2" else {"num_attention_heads": 2, "head_dim": 32}
    tiny.save(family, source, tie_word_embeddings=True, **sizes)  # vLLM needs heads of that width
    baked = sl.bake(source, steers, vectors=vectors, prompts=["the cat sat"], out=tmp_path / "baked")
    with engine(baked.path) as llm:
        [output] = generate(llm, [(random_ids(20, seed=0), [])])
    assert_equals_reference(Reference(source), vectors, steers, output)
