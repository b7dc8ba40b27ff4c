"""A checkpoint in half precision on a CPU: its matrices stay as they are, and every number is float32's."""

import gc
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from test_families import OWN_CACHES, assert_generations_equal, assert_scores_and_states_equal
from test_gradients import assert_gradients_equal

from steerline_data.errors import SteerlineError
from steerline_server.engines.torch.kernels.half_weights import HalfExperts, HalfMatrix, HalfWeight
from steerline_server.engines.torch.kernels.library import has_wide_vectors
from steerline_server.engines.torch.kernels.panels import Panels
from support import tiny
from support.checkpoints import as_bin, edit_json
from support.in_process import InProcess
from support.peculiarities import IGNORED
from support.reference import Reference

pytestmark = pytest.mark.skipif(not has_wide_vectors(), reason="only such a CPU keeps weights in half precision")

IN_FLOAT16 = ["llama", "gpt2", "gpt_neox", "mixtral", "bloom"]


def saved_in(half, source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    model = tf.AutoModelForCausalLM.from_pretrained(source, dtype=half)
    for weight in model.parameters():  # transformers widens DeepSeek's router as it loads
        weight.data = weight.data.to(getattr(torch, half))
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def widened_for_good(monkeypatch):
    """Lists the shapes of the weights that stop being narrow."""
    shapes = []
    become_ordinary = HalfWeight._become_ordinary

    def noting(weight):
        shapes.append(weight.shape)
        become_ordinary(weight)

    monkeypatch.setattr(HalfWeight, "_become_ordinary", noting)
    return shapes


@pytest.mark.parametrize(
    ("name", "half"),
    [*((name, "bfloat16") for name in [*IGNORED, "falcon", *OWN_CACHES]), *((name, "float16") for name in IN_FLOAT16)],
)
def test_a_family_keeps_its_weights_narrow_and_equals_the_reference(
    name, half, tiny_model, vectors, tmp_path, widened_for_good
):
    folder = saved_in(half, tiny_model(name), tmp_path)
    served = InProcess(folder, vectors)
    reference = Reference(folder)
    assert (served.info.dtype, served.info.weights_dtype) == ("float32", half)
    assert served.info.path == ("shared" if name in IGNORED else "plain")
    if name != "minimax":  # whose files round its tables of decay, so that its own steps stray from its own whole pass
        assert_generations_equal(served, reference)
    assert_scores_and_states_equal(served, reference)
    assert_gradients_equal(served, reference)
    # These multiply by some weights in ways of their own.
    assert bool(widened_for_good) == (name in ("falcon", "mamba", "jamba"))


def test_a_tied_head_and_embedding_are_one_narrow_copy(tmp_path, vectors):
    vocabulary = 4096  # no other matrix is nearly as large
    tiny.save("llama", tmp_path / "wide", tie_word_embeddings=True, vocab_size=vocabulary)
    folder = saved_in("bfloat16", tmp_path / "wide", tmp_path / "narrow")
    served = InProcess(folder, vectors)
    gc.collect()
    tensors = [held for held in gc.get_objects() if type(held) in (torch.Tensor, torch.nn.Parameter)]
    copies = {tensor.data_ptr(): tensor.dtype for tensor in tensors if tensor.numel() == vocabulary * tiny.HIDDEN}
    assert list(copies.values()) == [torch.bfloat16]
    assert_generations_equal(served, Reference(folder))


@pytest.mark.parametrize("wider", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight", "all"])
def test_a_weight_that_the_files_have_in_float32_is_not_rounded(wider, tiny_model, vectors, tmp_path):
    shutil.copytree(tiny_model(), tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    mixed = {name: weight if wider in (name, "all") else weight.bfloat16() for name, weight in weights.items()}
    save_file(mixed, tmp_path / "model.safetensors", {"format": "pt"})
    edit_json(tmp_path / "config.json", dtype="bfloat16")
    served = InProcess(tmp_path, vectors)
    assert served.info.weights_dtype == ("bfloat16" if wider == "model.norm.weight" else "float32")
    assert_scores_and_states_equal(served, Reference(tmp_path))


def test_a_model_that_cannot_fit_is_refused_by_its_narrow_size_before_its_weights_are_fetched(tiny_model, tmp_path):
    shutil.copytree(tiny_model(), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    edit_json(tmp_path / "config.json", dtype="bfloat16", intermediate_size=10**10)
    with pytest.raises(SteerlineError, match=r"too little memory: .* takes 15360.0 GB in bfloat16, .*; use a smaller"):
        InProcess(tmp_path, None)


def test_pickled_weights_stay_narrow_too(tiny_model, vectors, tmp_path):
    folder = saved_in("float16", tiny_model(), tmp_path / "safetensors")
    served = InProcess(as_bin(folder, tmp_path / "bin"), vectors)
    assert served.info.weights_dtype == "float16"
    assert_scores_and_states_equal(served, Reference(folder))


def test_without_a_compiler_the_weights_are_widened_as_they_load(tiny_model, vectors, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    folder = saved_in("bfloat16", tiny_model(), tmp_path)
    served = InProcess(folder, vectors)
    assert served.info.weights_dtype == "float32"
    assert_scores_and_states_equal(served, Reference(folder))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda weight: weight.div_(2),  # as RWKV rescales its own
        lambda weight: weight.data.mul_(3),
        lambda weight: weight[1].zero_(),
        lambda weight: weight.T.add_(1),
        lambda weight: torch.cat([weight, weight]),
        lambda weight: torch.nn.functional.embedding(torch.tensor([0]), weight, max_norm=0.1),
    ],
)
def test_any_other_use_of_a_weight_does_what_it_would_to_a_float32_one(use, transposed, packed):
    stored = torch.randn(70, 6).bfloat16()
    ordinary = stored.float()
    weight = HalfMatrix(stored, transposed)
    if packed:
        weight.pack()
        assert isinstance(weight.held, Panels)
    with torch.inference_mode():
        assert torch.equal(use(weight), use(ordinary))
    assert torch.equal(weight, ordinary)
    assert not weight.is_inference()


def test_a_change_to_one_expert_is_kept():
    stored = torch.randn(3, 4, 6).bfloat16()
    experts = HalfExperts(stored)
    experts[1].mul_(2)
    np.testing.assert_array_equal(
        experts.sum((1, 2)), (stored.float() * torch.tensor([1, 2, 1])[:, None, None]).sum((1, 2))
    )


def test_a_token_past_the_embedding_is_refused_and_does_not_read_the_padding():
    weight = HalfMatrix(torch.ones(70, 6).bfloat16())
    weight.pack()
    with pytest.raises(IndexError):
        torch.nn.functional.embedding(torch.tensor([70]), weight)
