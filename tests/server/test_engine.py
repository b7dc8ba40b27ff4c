"""The torch engine against the reference, through a real server."""

import numpy as np
import pytest
import torch

import steerline as sl
from conformance.cases import CaseConformance
from conformance.generation import GenerationConformance
from conformance.scores import CHOICES, TEXTS, Conformance, Served
from steerline_data.sites import Site
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.states import Activations, States, StateValues
from steerline_server.engines.torch.engine import TorchEngine
from support import tiny
from support.reference import Reference, assert_scores_equal, assert_states_equal

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TestTinyModels(Conformance, CaseConformance, GenerationConformance):
    @pytest.fixture(scope="class", params=tiny.SHARED + tiny.PLAIN)
    @staticmethod
    def served(request, tiny_model, vectors):
        with sl.launch(tiny_model(architecture := request.param)) as client:
            assert client.info().path == ("shared" if architecture in tiny.SHARED else "plain")
            yield Served(client, Reference(tiny_model(architecture)), vectors)


@pytest.fixture(scope="module")
def smollm():
    rng = np.random.default_rng(0)
    vectors = sl.Vectors({"a": rng.normal(size=(30, 576)), "b": rng.normal(size=(30, 576)) / 4})
    with sl.launch(SMOLLM, dtype="float32") as client:
        yield Served(client, Reference(SMOLLM), vectors, examples=3)


def test_a_real_model_equals_the_reference_on_random_batches(smollm):
    Conformance().test_every_item_of_a_random_batch_equals_the_reference(smollm)


def test_a_real_model_equals_the_reference_in_a_sweep_and_a_capture(smollm):
    Conformance().test_a_sweep_equals_the_reference(smollm, 0, "last", 1, False)
    Conformance().test_means_and_projections_equal_those_of_the_states(smollm)


def test_norm_and_head_over_the_last_layer_give_the_logits(smollm):
    model = smollm.reference.model
    ours = smollm.client.capture(TEXTS[:1], choices=CHOICES[0])
    assert_states_equal(ours.to_numpy()[0], smollm.reference.states(TEXTS[0])[:, -1])
    with torch.no_grad():
        logprobs = model.lm_head(model.model.norm(torch.tensor(ours.to_numpy()[0, -1]))).log_softmax(-1)
    tokens = [smollm.reference.encode(choice)[0] for choice in CHOICES[0]]
    assert_scores_equal(ours.scores.row(0, named=True), logprobs[tokens].numpy())


def test_bfloat16_is_no_further_from_float32_than_transformers_own(smollm):
    def last_tokens(reference):
        with torch.no_grad():
            output = reference.model(torch.tensor(prompts), output_hidden_states=True, logits_to_keep=1)
        return output.logits[:, -1].float().log_softmax(-1)[:, tokens].numpy(), output.hidden_states[21][
            :, -1
        ].float().numpy()

    ids = smollm.reference.encode(" ".join(TEXTS) * 4)
    prompts = [ids[:3] + ids[at : at + 4] + [100 + at] for at in range(100)]
    tokens = [smollm.reference.encode(choice)[0] for choice in CHOICES[0]]
    with sl.launch(SMOLLM, dtype="bfloat16") as client:
        captured = client.capture(prompts, layers=[20], choices=CHOICES[0])
    assert captured.manifest.dtype == "bfloat16"
    ours = np.array(captured.scores["logprobs"].to_list()), captured.to_numpy()[:, 0]
    for mine, theirs, exact in zip(
        ours, last_tokens(Reference(SMOLLM, torch.bfloat16)), last_tokens(smollm.reference), strict=True
    ):
        assert 0 < np.sqrt(np.mean((mine - exact) ** 2)) <= 1.5 * np.sqrt(np.mean((theirs - exact) ** 2))


@pytest.mark.parametrize("architecture", tiny.SHARED)
@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_a_batch_of_several_chunks_keeps_to_the_rule_in_both_dtypes(architecture, compiler, tiny_model, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    prompts = np.random.default_rng(0).integers(2, tiny.VOCABULARY, (12, 150))
    prompts[:, :20] = prompts[0, :20]
    checkpoint, read = find_checkpoint(str(tiny_model(architecture))), States((Site(2),), range(150), Activations(64))
    ours, theirs = {}, {}
    for dtype in ("float32", "bfloat16"):
        items = [Item(tuple(ids), CaseList([()]), (read,)) for ids in prompts.tolist()]
        outputs, _ = TorchEngine(checkpoint, dtype, "cpu").run(items, lambda: None)
        ours[dtype] = np.array([output.of(StateValues).values[:, 0] for output in outputs])
        with torch.no_grad():
            model = Reference(tiny_model(architecture), getattr(torch, dtype)).model
            theirs[dtype] = model(torch.tensor(prompts), output_hidden_states=True).hidden_states[3].float().numpy()
    assert_states_equal(ours["float32"], theirs["float32"])
    mine, own = (np.linalg.norm(states["bfloat16"] - theirs["float32"]) for states in (ours, theirs))
    assert 0 < mine <= 1.5 * own
