"""More of vLLM's own layers, each of which passes the stream on in another way."""

import numpy as np
import pytest
from families import assert_family_is_steered
from running import service
from suite import StreamSuite

import steerline as sl
from conformance.scores import CHOICES, Served
from conformance.sites import PROMPT, SITES
from support.reference import Reference


@pytest.mark.parametrize("family", ["glm4", "gpt2", "granite", "llama4"])
def test_a_family_is_steered_at_every_site(tiny_model, vectors, family):
    assert_family_is_steered(tiny_model(family), vectors, SITES)


def test_a_parallel_block_has_no_middle(tiny_model, vectors):
    assert_family_is_steered(tiny_model("cohere"), vectors, [site for site in SITES if site != "resid_mid"])


@pytest.mark.parametrize("family", ["gemma4", "gemma4-moe"])
def test_gemma4_is_steered_at_every_site(tiny_model, vectors, family):
    assert_family_is_steered(tiny_model(family), vectors, SITES)


def test_heads_of_two_widths_are_patched_in_one_call_as_on_the_torch_engine(tiny_model):
    def patched(client):
        assert client.info().layer_widths["heads"] == [128, 256, 128, 256]
        tables = [
            client.patch([PROMPT], [PROMPT[::-1]], CHOICES[0], site="heads", by=by)
            for by in (["layer"], ["layer", "head"])
        ]
        return [logprobs for table in tables for logprobs in table["logprobs"].to_list()]

    with sl.launch(str(tiny_model("gemma4"))) as client:
        expected = patched(client)
    with service(tiny_model("gemma4"), "--num-gpu-blocks-override=120") as client:
        np.testing.assert_allclose(patched(client), expected, atol=1e-3, rtol=0)


def test_every_site_is_found_under_lora(tiny_model, vectors):
    assert_family_is_steered(tiny_model(), vectors, SITES, enable_lora=True, dtype="float32")


def test_deepseek_is_steered_at_every_site(tiny_model, vectors, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")  # on a CPU, vLLM's latent attention takes only the real model's sizes
    assert_family_is_steered(tiny_model("deepseek_v3"), vectors, SITES)


def test_a_hybrid_has_heads_only_where_it_has_attention(tiny_model, vectors):
    info = assert_family_is_steered(tiny_model("lfm2"), vectors, SITES)
    assert info.layer_widths == {"heads": (0, 64, 0, 64)}


class TestHybrid(StreamSuite):
    @pytest.fixture(scope="class")
    @staticmethod
    def served(tiny_model, vectors):
        with service(tiny_model("lfm2"), "--num-gpu-blocks-override=120") as client:
            yield Served(client, Reference(tiny_model("lfm2")), vectors, examples=5)
