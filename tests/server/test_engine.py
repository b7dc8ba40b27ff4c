"""The torch engine against the reference, through a real server."""

import numpy as np
import pytest
import torch

import steerline as sl
from conformance.cases import CaseConformance
from conformance.generation import GenerationConformance
from conformance.half_precision import assert_as_close_as_transformers
from conformance.scores import CHOICES, TEXTS, Conformance, Served
from conformance.sites import SiteConformance
from steerline_data.sites import Site
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.states import Activations, States, StateValues
from steerline_server.engines.torch.engine import TorchEngine
from support import tiny
from support.forked import forked_client
from support.reference import Reference, assert_scores_equal, assert_states_equal

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TestTinyModels(Conformance, CaseConformance, GenerationConformance):
    @pytest.fixture(scope="class", params=tiny.SHARED + tiny.PLAIN)
    @staticmethod
    def served(request, tiny_model, vectors):
        architecture = request.param
        with forked_client(tiny_model(architecture)) as client:
            assert client.info().path == ("shared" if architecture in tiny.SHARED else "plain")
            yield Served(client, Reference(tiny_model(architecture)), vectors)


class TestSites(SiteConformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def served(client, reference, vectors):
        return Served(client, reference, vectors)


@pytest.fixture(scope="module")
def smollm():
    rng = np.random.default_rng(0)
    vectors = sl.Vectors({"a": rng.normal(size=(30, 576)), "b": rng.normal(size=(30, 576)) / 4})
    with sl.launch(SMOLLM, dtype="float32") as client:
        yield Served(client, Reference(SMOLLM), vectors, examples=3)


def test_a_real_model_equals_the_reference_on_random_batches(smollm):
    Conformance().test_every_item_of_a_random_batch_equals_the_reference(smollm)


def test_a_real_model_equals_the_reference_in_a_sweep_and_a_capture(smollm):
    Conformance().test_a_sweep_equals_the_reference(smollm, CHOICES[0], "last", "add", "relative", logprobs=False)
    Conformance().test_means_and_projections_equal_those_of_the_states(smollm)


def test_norm_and_head_over_the_last_layer_give_the_logits(smollm):
    model = smollm.reference.model
    ours = smollm.client.capture(TEXTS[:1], choices=CHOICES[0])
    assert_states_equal(ours.to_numpy()[0], smollm.reference.states(TEXTS[0])[:, -1])
    last_layer = torch.tensor(ours.to_numpy()[0, -1])
    with torch.no_grad():
        logprobs = model.lm_head(model.model.norm(last_layer)).log_softmax(-1)
    tokens = [smollm.reference.encode(choice)[0] for choice in CHOICES[0]]
    assert_scores_equal(ours.scores.row(0, named=True), logprobs[tokens].numpy())


def test_bfloat16_is_no_further_from_float32_than_transformers_own(smollm):
    layer = 20
    ids = smollm.reference.encode(" ".join(TEXTS) * 4)
    prompts = [ids[:3] + ids[start : start + 4] + [100 + start] for start in range(100)]
    choice_ids = [smollm.reference.encode(choice)[0] for choice in CHOICES[0]]

    def at_last_token(reference):
        """Returns the logprobs [prompts, choices] and the layer's states [prompts, hidden]."""
        with torch.no_grad():
            output = reference.model(torch.tensor(prompts), output_hidden_states=True, logits_to_keep=1)
        logprobs = output.logits[:, -1].float().log_softmax(-1)[:, choice_ids]
        states = output.hidden_states[1 + layer][:, -1].float()  # the first are the embeddings
        return logprobs.numpy(), states.numpy()

    with sl.launch(SMOLLM, dtype="bfloat16") as client:
        captured = client.capture(prompts, layers=[layer], choices=CHOICES[0])
    assert captured.manifest.dtype == "bfloat16"
    their_logprobs, their_states = at_last_token(Reference(SMOLLM, torch.bfloat16))
    exact_logprobs, exact_states = at_last_token(smollm.reference)
    assert_as_close_as_transformers(captured.scores["logprobs"].to_list(), their_logprobs, exact_logprobs)
    assert_as_close_as_transformers(captured.to_numpy()[:, 0], their_states, exact_states)


@pytest.mark.parametrize("architecture", tiny.SHARED)
@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_a_batch_of_several_chunks_keeps_to_the_rule_in_both_dtypes(architecture, compiler, tiny_model, monkeypatch):
    """In float32 it equals transformers, and in bfloat16 it is about as close to that as transformers' own is."""
    monkeypatch.setenv("CC", compiler)
    folder = tiny_model(architecture)
    checkpoint = find_checkpoint(str(folder))
    layer = 2
    prompts = np.random.default_rng(0).integers(2, tiny.VOCABULARY, (12, 150))
    prompts[:, :20] = prompts[0, :20]
    readout = States((Site(layer),), range(150), Activations(tiny.HIDDEN))

    def ours(dtype):
        items = [Item(tuple(ids), CaseList([()]), (readout,)) for ids in prompts.tolist()]
        outputs = TorchEngine(checkpoint, dtype, "cpu").run(items, lambda: None).outputs
        return np.array([output.of(StateValues).values[:, 0] for output in outputs])

    def theirs(dtype):
        with torch.no_grad():
            output = Reference(folder, dtype).model(torch.tensor(prompts), output_hidden_states=True)
        return output.hidden_states[1 + layer].float().numpy()  # the first are the embeddings

    exact = theirs(torch.float32)
    assert_states_equal(ours("float32"), exact)
    assert_as_close_as_transformers(ours("bfloat16"), theirs(torch.bfloat16), exact)
