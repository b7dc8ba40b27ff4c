"""More of vLLM's own layers, each of which passes the stream on in another way."""

import pytest
from families import assert_family_is_steered

from conformance.sites import SITES


@pytest.mark.parametrize("family", ["glm4", "gpt2", "granite", "llama4"])
def test_a_family_is_steered_at_every_site(tiny_model, vectors, family):
    assert_family_is_steered(tiny_model(family), vectors, SITES)


def test_a_parallel_block_has_no_middle(tiny_model, vectors):
    assert_family_is_steered(tiny_model("cohere"), vectors, [site for site in SITES if site != "resid_mid"])


@pytest.mark.parametrize("family", ["gemma4", "gemma4-moe"])
def test_gemma4_is_steered_at_every_site(tiny_model, vectors, family):
    assert_family_is_steered(tiny_model(family), vectors, SITES)


def test_deepseek_is_steered_at_every_site(tiny_model, vectors, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")  # on a CPU, vLLM's latent attention takes only the real model's sizes
    assert_family_is_steered(tiny_model("deepseek_v3"), vectors, SITES)


def test_a_hybrid_has_heads_only_where_it_has_attention(tiny_model, vectors):
    info = assert_family_is_steered(tiny_model("lfm2"), vectors, SITES)
    assert info.layer_widths == {"heads": (0, 64, 0, 64)}
