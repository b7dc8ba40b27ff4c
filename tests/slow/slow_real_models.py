"""Real weights of three families that are not Llama, against the reference."""

import numpy as np
import pytest
import torch

import steerline as sl
from conformance.generation import assert_greedy, generate
from conformance.half_precision import assert_as_close_as_transformers
from conformance.scores import TEXTS, Conformance, Served
from support.reference import Reference, assert_scores_equal, assert_states_equal

STEERS = [sl.Steer("a", [3], alpha=0.2, scale="relative"), sl.Steer("b", [7], op="clamp", positions="answer")]
CHOICES = [" Yes", " No way"]


def random_vectors(info):
    rng = np.random.default_rng(0)
    return sl.Vectors({name: rng.normal(size=(info.layers, info.hidden)) for name in "ab"})


def test_gpt2():
    with sl.launch("openai-community/gpt2") as client:
        assert client.info().path == "shared"
        served = Served(client, Reference("openai-community/gpt2"), random_vectors(client.info()), examples=5)
        Conformance().test_every_item_of_a_random_batch_equals_the_reference(served)
        Conformance().test_a_sweep_equals_the_reference(
            served, [" Yes", " No"], "all", "add", "relative", logprobs=True
        )
        prompt = served.reference.encode(TEXTS[0])
        assert_greedy(served, prompt, STEERS, generate(served, prompt, STEERS))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_pythia(dtype):
    """Its attention scores are huge, and magnify rounding."""
    name = "EleutherAI/pythia-160m"
    prompts = [f"{text[:length]}. Answer:" for text in TEXTS[::2] for length in range(4, 20, 2)]
    with sl.launch(name, dtype=dtype) as client:
        assert (client.info().path, client.info().path_reason) == ("shared", "")
        vectors = random_vectors(client.info())
        ours = client.score(prompts, CHOICES, steers=STEERS, vectors=vectors)["logprobs"].to_list()

    def scores(precision):
        reference = Reference(name, precision)
        reference.model.set_attn_implementation("sdpa")  # the eager one overflows float16
        return [reference.logprobs(prompt, CHOICES, STEERS, vectors) for prompt in prompts]

    if dtype == "float32":
        np.testing.assert_allclose(ours, scores(torch.float32), atol=1e-3, rtol=0)
    else:
        assert_as_close_as_transformers(ours, scores(getattr(torch, dtype)), scores(torch.float32))


def test_smollm3():
    """It takes 12 GB in float32, so the server has ended before the reference loads."""
    name = "HuggingFaceTB/SmolLM3-3B"
    with sl.launch(name, dtype="float32") as client:
        assert client.info().path == "shared"
        vectors = random_vectors(client.info())
        served = Served(client, reference=None, vectors=vectors)
        captured = client.capture(TEXTS, choices=CHOICES, steers=STEERS, vectors=vectors)
        tokens = generate(served, TEXTS[0], STEERS)
    reference = Reference(name)
    served.reference = reference
    for text, row, states in zip(TEXTS, captured.scores.to_dicts(), captured.to_numpy(), strict=True):
        assert_scores_equal(row, reference.logprobs(text, CHOICES, STEERS, vectors))
        assert_states_equal(states, reference.states(text, STEERS, vectors)[:, -1])
    assert_greedy(served, reference.encode(TEXTS[0]), STEERS, tokens)
