"""Checkpoints in bitsandbytes' 8 and 4 bits, with the head quantised too, against transformers."""

import functools
import shutil

import numpy as np
import pytest
import torch
import transformers as tf

import steerline as sl
from conformance.half_precision import assert_as_close_as_transformers
from steerline_server.engines.base import never_pause, nothing_follows
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.readouts.own_tokens import OwnTokens, TokenLogprobs
from steerline_server.engines.torch.models.loading import load_model
from steerline_server.engines.torch.plain import head as plain_head
from steerline_server.engines.torch.shared import decoder
from steerline_server.scheduling.batch import compute
from support import tiny
from support.checkpoints import short_ticks  # noqa: F401
from support.forked import forked_client
from support.hub import running_hub
from support.in_process import InProcess, assert_greedy, reference_logprobs
from support.reference import Reference, kl
from support.serving import serve

PATHS = {"llama": "shared", "falcon": "plain"}
PROMPTS = np.random.default_rng(0).integers(2, 300, (12, 8)).tolist()
CHOICES = [[9], [10, 11], [12]]
STEERS = [sl.Steer("a", [1], alpha=0.3, scale="relative")]


@pytest.fixture(autouse=True)
def same_product_on_every_cpu(monkeypatch):
    """Where a CPU has bfloat16 units, bitsandbytes would round a 4-bit product's input to that."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """`checkpoint(name, bits)` is the folder of a tiny model, which is unquantised if `bits` is None."""

    @functools.cache
    def make(name, bits, dtype):
        folder = tmp_path_factory.mktemp(name) / "model"
        if bits is None:
            tiny.save(name, folder, tie_word_embeddings=False)
            return folder
        unquantised = make(name, None, torch.float32)
        shutil.copytree(unquantised, folder)
        # An empty list of modules to skip replaces the default one, which has the head.
        settings = tf.BitsAndBytesConfig(load_in_8bit=bits == 8, load_in_4bit=bits == 4, llm_int8_skip_modules=[])
        model = tf.AutoModelForCausalLM.from_pretrained(
            unquantised, dtype=dtype, quantization_config=settings, device_map="cpu"
        )
        assert type(model.lm_head).__module__.startswith("bitsandbytes")
        model.save_pretrained(folder)
        return folder

    def folder_of(name, bits, dtype=torch.float32):
        return make(name, bits, dtype)  # in full, or the cache would tell a default from the same value given

    return folder_of


def scores(reference, vectors, prompts=PROMPTS):
    """Returns the steered logprobs [prompts, choices]."""
    return np.array([reference_logprobs(reference, prompt, CHOICES, STEERS, vectors) for prompt in prompts])


@pytest.fixture(scope="module")
def transformers_scores(checkpoint, vectors):
    """`transformers_scores(name, bits, dtype)` is the reference's `scores`, with that dtype stored and computed."""

    @functools.cache
    def score(name, bits, dtype=torch.float32):
        return scores(Reference(checkpoint(name, bits, dtype), dtype), vectors)

    return score


def served_scores(served):
    outputs = served.run([served.item(prompt, [STEERS], CHOICES) for prompt in PROMPTS])
    return np.array([output.of(ChoiceLogprobs).logprobs[0] for output in outputs])


@pytest.mark.parametrize("name", PATHS)
def test_four_bits_score_and_generate_as_in_transformers(name, checkpoint, vectors):
    served = InProcess(checkpoint(name, 4), vectors)
    reference = Reference(checkpoint(name, 4))
    assert (served.info.path, served.info.dtype) == (PATHS[name], "float32+bitsandbytes")
    np.testing.assert_allclose(served_scores(served), scores(reference, vectors), atol=1e-3, rtol=0)
    [tokens] = served.generate([served.generation(PROMPTS[0], STEERS)])
    assert_greedy(reference, PROMPTS[0], STEERS, vectors, tokens)


@pytest.mark.parametrize("name", PATHS)
def test_four_bits_give_the_kl_that_transformers_does(name, checkpoint, vectors):
    served = InProcess(checkpoint(name, 4), vectors)
    reference = Reference(checkpoint(name, 4))
    prompt = PROMPTS[0]
    cases = CaseList([(), served.case(STEERS)])
    scored = OwnTokens(range(1, len(prompt)), kl=True)
    [output] = served.run([Item(tuple(prompt), cases, (scored,))])
    _, steered_kl = output.of(TokenLogprobs).kl

    baseline = reference.run(prompt, len(prompt), [], vectors).logprobs
    steered = reference.run(prompt, len(prompt), STEERS, vectors).logprobs
    expected = kl(baseline, steered)[:-1]  # the last token predicts none of the prompt's
    assert expected.max() > 0.01
    np.testing.assert_allclose(steered_kl, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", PATHS)
def test_eight_bits_score_as_in_transformers_within_their_own_rounding(name, checkpoint, transformers_scores, vectors):
    """Each product rounds its input to 8 bits, and which columns it spares depends on the whole batch."""
    served = InProcess(checkpoint(name, 8), vectors)
    assert (served.info.path, served.info.dtype) == (PATHS[name], "float32+bitsandbytes")
    expected = transformers_scores(name, 8)
    unquantised = transformers_scores(name, None)
    assert np.linalg.norm(served_scores(served) - expected) < np.linalg.norm(unquantised - expected)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_sweep_through_a_server_takes_the_choices_logits_from_the_quantised_head(bits, checkpoint, vectors):
    """Without `kl`, a sweep asks the head for its choices' logits alone."""
    folder = checkpoint("llama", bits)
    choices = [" Yes", " No", " the"]
    with forked_client(folder) as client:
        table = client.sweep(PROMPTS, choices, vectors, alphas=[1], layers=[3]).drop_nulls("case")
        states = client.capture(PROMPTS, layers=[3]).to_numpy()[:, 0]
    reference = Reference(folder)
    _, endings = reference.split(PROMPTS[0], choices)
    tokens = [token for [token] in endings]
    for row in table.to_dicts():
        steered = torch.tensor(states[row["row"]] + vectors[row["vector"]][3])
        with torch.no_grad():
            logits = reference.model.lm_head(reference.model.model.norm(steered[None]))[0]
        np.testing.assert_allclose(row["probs"], logits[tokens].softmax(0), atol=1e-2, rtol=0)


def test_a_four_bit_layer_that_does_not_fit_the_kernel_for_bfloat16_units_takes_the_general_product(
    checkpoint, monkeypatch
):
    folder = checkpoint("llama", 4)
    general = Reference(folder).layers[0].mlp
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    mlp = load_model(find_checkpoint(str(folder)), device="cpu").model.layers[0].mlp
    assert mlp.up_proj.support_avx512bf16_for_cpu  # its 64 inputs fill one block, and it keeps the faster kernel
    neurons = torch.linspace(-1, 1, 96)[None]  # a block and a half
    with torch.no_grad():
        assert torch.equal(mlp.down_proj(neurons), general.down_proj(neurons))


def test_serving_four_bits_asks_the_hub_for_no_code(checkpoint, monkeypatch, tmp_path):
    """On a CPU with bfloat16 units, bitsandbytes asks the hub for a compiled kernel as it is imported."""
    folder = checkpoint("llama", 4)
    monkeypatch.delenv("LOCAL_KERNELS")  # which the tests set for themselves
    with running_hub(monkeypatch, tmp_path) as hub, serve(folder) as server, sl.connect(server.address) as client:
        assert client.score(["the cat"], [" sat", " ran"]).height == 1
    assert hub.asked == []


@pytest.mark.parametrize(
    ("stored", "asked", "computed"), [(torch.bfloat16, None, "float32"), (torch.float32, "bfloat16", "bfloat16")]
)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", PATHS)
def test_the_dtype_is_the_one_that_was_chosen_whatever_the_file_has(
    name, bits, stored, asked, computed, checkpoint, transformers_scores, vectors
):
    served = InProcess(checkpoint(name, bits, stored), vectors, asked, "cpu")
    assert (served.info.path, served.info.dtype) == (PATHS[name], f"{computed}+bitsandbytes")
    theirs = transformers_scores(name, bits, torch.bfloat16)
    exact = transformers_scores(name, None)
    assert_as_close_as_transformers(served_scores(served), theirs, exact)


@pytest.mark.parametrize(("bits", "fault"), [(8, "our scores differ from its own"), (4, "our score of it fails")])
def test_the_check_at_the_start_catches_a_head_that_is_read_by_its_raw_weights(bits, fault, checkpoint, monkeypatch):
    monkeypatch.setattr(decoder, "is_plain_linear", lambda head: True)
    assert fault in InProcess(checkpoint("llama", bits), None).info.path_reason
    monkeypatch.setattr(plain_head, "is_plain_linear", lambda head: True)
    with pytest.raises(sl.SteerlineError, match=r"cannot load .*Steerline cannot read or steer it"):
        InProcess(checkpoint("llama", bits), None, "bfloat16")  # in float32, the plain path never reads them


def test_in_eight_bits_a_neighbour_that_overflows_spoils_no_other_score(checkpoint, vectors):
    """Its states are among those from which bitsandbytes picks the columns to spare.

    Attention spreads its NaN over a tile, whose size depends on the CPU, and `compute` reruns the items that it
    reaches. There are enough prompts for many to lie beyond that tile, and so to keep the scores of the shared batch.
    """
    prompts = np.random.default_rng(0).integers(2, 300, (36, 8)).tolist()
    served = InProcess(checkpoint("llama", 8), vectors)
    wild = served.item(prompts[0], [[sl.Steer("a", [0], alpha=1e30)]], CHOICES)
    items = [wild, *(served.item(prompt, [STEERS], CHOICES) for prompt in prompts)]
    assert sum(output.is_finite() for output in served.run(items)) >= 12

    spoilt, *outputs = compute(served.engine, items, never_pause, nothing_follows).outputs
    assert np.isnan(spoilt.of(ChoiceLogprobs).logprobs).all()
    ours = np.array([output.of(ChoiceLogprobs).logprobs[0] for output in outputs])
    theirs = scores(Reference(checkpoint("llama", 8)), vectors, prompts)
    exact = scores(Reference(checkpoint("llama", None)), vectors, prompts)
    assert_as_close_as_transformers(ours, theirs, exact)
