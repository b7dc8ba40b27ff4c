"""Baked checkpoints, loaded by stock transformers, against the reference's hooks on the source."""

import json
import shutil
import weakref

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import steerline as sl
from steerline_data.fixed_edits import Addition, Projection, Zeroing
from steerline_data.sites import Site
from steerline_server.baking import baker
from steerline_server.baking.baker import CheckpointBaker
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.torch.models.architectures import FAMILIES
from support import tiny
from support.checkpoints import as_bin, edit_json, in_dtype, save_adapter, short_ticks  # noqa: F401
from support.reference import Reference

IDS = [0, 40, 41, 42, 300, 7, 99]
ROWS = np.random.default_rng(0).normal(size=(tiny.LAYERS, tiny.HIDDEN)).astype(np.float32)
UNITS = ROWS / np.linalg.norm(ROWS, axis=1, keepdims=True)
VECTORS = sl.Vectors({"v": ROWS})
HEAD_1 = slice(16, 32)

WITH_BIASES = {"llama", "granite", "smollm3", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt", "phi", "starcoder2"}
WITH_NORMED_OUTPUTS = {"gemma2", "gemma3", "gemma3-vision", "olmo2", "olmo3", "exaone4", "glm4"}
WITH_EXPERTS = {"mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "gpt_oss", "deepseek_v3"}
ALWAYS_TIED = {"cohere", "cohere2"}
EVERY_FAMILY = sorted(FAMILIES.keys() - {"gemma3_text"} | {"gemma3-vision"})


def baker_of(folder):
    return CheckpointBaker(str(folder), find_checkpoint(str(folder)).revision)


def bake(source, edits, folder):
    folder.mkdir()
    return baker_of(source).write(edits, folder, progress=None)


def loaded_whole(folder):
    """Returns the reference of a folder in which transformers finds no tensor missing, and none to spare."""
    _, report = tf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return Reference(folder)


def assert_behaves_as(baked, source, steers):
    reference = Reference(source)
    expected = reference.run(IDS, len(IDS), steers, VECTORS).logprobs
    assert np.abs(expected - reference.run(IDS, len(IDS)).logprobs).max() > 0.05
    np.testing.assert_allclose(loaded_whole(baked).run(IDS, len(IDS)).logprobs, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_every_family_loses_a_zeroed_head(family, tiny_model, tmp_path):
    bake(tiny_model(family), [Zeroing(Site(1, "heads"), HEAD_1)], tmp_path / "baked")
    assert_behaves_as(tmp_path / "baked", tiny_model(family), [sl.Steer(None, [1], op="zero", site="heads", heads=[1])])


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_an_addition_is_exact_or_is_refused_with_the_reason(family, tiny_model, tmp_path):
    edits = [Addition(Site(1), ROWS[1]), Addition(Site(3), ROWS[3])]
    if family in WITH_BIASES:
        bake(tiny_model(family), edits, tmp_path / "baked")
        assert_behaves_as(tmp_path / "baked", tiny_model(family), [sl.Steer("v", [1, 3])])
        return
    reason = "has no bias after its mlp"
    if family in WITH_NORMED_OUTPUTS:
        reason = "norms what its blocks write"
    elif family in WITH_EXPERTS:
        reason = "has experts"
    with pytest.raises(sl.SteerlineError, match=reason):
        baker_of(tiny_model(family)).check(edits)


@pytest.mark.parametrize("family", sorted(set(EVERY_FAMILY) - WITH_NORMED_OUTPUTS - WITH_EXPERTS - ALWAYS_TIED))
def test_a_projected_stream_is_the_ablation_of_every_writer_with_the_head_left_whole(family, tiny_model, tmp_path):
    edits = [Projection(Site(layer), UNITS[[2]], alpha=1) for layer in range(tiny.LAYERS)]
    bake(tiny_model(family), edits, tmp_path / "baked")
    writers = {"resid_pre": [0], "attn_out": "all", "mlp_out": "all"}
    steers = [sl.Steer("v", layers, op="project_out", from_layer=2, site=site) for site, layers in writers.items()]
    assert_behaves_as(tmp_path / "baked", tiny_model(family), steers)


@pytest.mark.parametrize(
    ("site", "writers"),
    [
        (Site(2, "resid_post"), {"attn_out": [2], "mlp_out": [2]}),
        (Site(2, "resid_mid"), {"mlp_out": [1], "attn_out": [2]}),
        (Site(2, "resid_pre"), {"attn_out": [1], "mlp_out": [1]}),
        (Site(0, "resid_mid"), {"resid_pre": [0], "attn_out": [0]}),
    ],
)
def test_a_projection_at_one_layer_is_made_by_the_nearest_writers(site, writers, tiny_model, tmp_path):
    done = bake(tiny_model(), [Projection(site, UNITS[[2]], alpha=1)], tmp_path / "baked")
    steers = [sl.Steer("v", layers, op="project_out", from_layer=2, site=own) for own, layers in writers.items()]
    assert_behaves_as(tmp_path / "baked", tiny_model(), steers)
    assert "not out of the whole stream" in done.differences[0]


@pytest.mark.parametrize(
    ("family", "site", "reason"),
    [
        ("gemma2", Site(1), "norms what its blocks write"),
        ("mixtral", Site(1), "has experts"),
        ("cohere", Site(0), "embeddings are its head too"),
        ("opt-350m", Site(0), "not as wide as its stream"),
    ],
)
def test_a_projection_that_the_weights_cannot_hold_is_refused(family, site, reason, tiny_model):
    with pytest.raises(sl.SteerlineError, match=reason):
        baker_of(tiny_model(family)).check([Projection(site, UNITS[[0]], alpha=1)])


def test_a_stream_that_is_clamped_from_layer_0_on_has_that_value_at_each(tiny_model, tmp_path):
    edits = []
    for layer, value in {0: 5.0, 1: -3.0}.items():
        edits += [Projection(Site(layer), UNITS[[0]], alpha=1), Addition(Site(layer), value * UNITS[0])]
    bake(tiny_model(), edits, tmp_path / "baked")
    readings = loaded_whole(tmp_path / "baked").states(IDS) @ UNITS[0]  # [layers, tokens]
    np.testing.assert_allclose(readings[0], 5, atol=1e-4)
    np.testing.assert_allclose(readings[1], -3, atol=1e-4)


def test_only_the_recorded_tensors_differ_and_they_keep_their_dtype(tiny_model, tmp_path):
    source = in_dtype(tiny_model(), tmp_path / "source", torch.bfloat16)
    done = bake(
        source, [Projection(Site(0, "attn_out"), UNITS[[0]], 1), Addition(Site(2), ROWS[2])], tmp_path / "baked"
    )
    before = load_file(source / "model.safetensors")
    after = load_file(tmp_path / "baked/model.safetensors")
    assert {tensor.dtype for tensor in after.values()} == {torch.bfloat16}
    assert done.changed_tensors == ["model.layers.0.self_attn.o_proj.weight", "model.layers.2.mlp.down_proj.bias"]
    assert [name for name in before if not before[name].equal(after[name])] == done.changed_tensors[:1]
    assert sorted(done.new_tensors) == sorted(after.keys() - before.keys())
    assert [name for name in done.new_tensors if after[name].any()] == done.changed_tensors[1:]
    config = json.loads((source / "config.json").read_text())
    assert json.loads((tmp_path / "baked/config.json").read_text()) == config | {"mlp_bias": True}


def test_a_sharded_checkpoint_stays_sharded_and_is_held_one_tensor_at_a_time(tiny_model, tmp_path, monkeypatch):
    source = shutil.copytree(tiny_model(), tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    Reference(tiny_model()).model.save_pretrained(source, max_shard_size="200KB")
    (source / "LICENSE").write_text("Terms")
    read = []
    most_alive = []

    def watched(name, stored, read_tensor=baker.read_tensor):
        tensor = read_tensor(name, stored)
        read.append(weakref.ref(tensor))
        most_alive.append(sum(reference() is not None for reference in read))
        return tensor

    monkeypatch.setattr(baker, "read_tensor", watched)
    bake(source, [Addition(Site(1), ROWS[1])], tmp_path / "baked")
    assert max(most_alive) == 1
    assert sorted(path.name for path in (tmp_path / "baked").iterdir()) == sorted(
        path.name for path in source.iterdir()
    )
    assert len(list(source.glob("*.safetensors"))) > 2
    assert_behaves_as(tmp_path / "baked", source, [sl.Steer("v", [1])])


def test_gpt2_is_baked_under_the_names_that_its_published_files_have(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model("gpt2"), tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    renamed = {name.removeprefix("transformer."): weight for name, weight in weights.items()}
    save_file(renamed, source / "model.safetensors", {"format": "pt"})
    done = bake(source, [Projection(Site(0, "resid_pre"), UNITS[[0]], alpha=0.5)], tmp_path / "baked")
    assert (done.changed_tensors, done.new_tensors) == (["wte.weight", "wpe.weight"], ["lm_head.weight"])
    steer = sl.Steer("v", [0], op="project_out", alpha=0.5, site="resid_pre")
    assert_behaves_as(tmp_path / "baked", source, [steer])


def test_a_bias_that_overflows_the_checkpoints_dtype_is_refused(tiny_model, tmp_path):
    source = in_dtype(tiny_model(), tmp_path / "source", torch.float16)
    with pytest.raises(sl.SteerlineError, match=r"down_proj.bias does not fit in torch.float16"):
        bake(source, [Addition(Site(1), 1e5 * ROWS[1])], tmp_path / "baked")


def test_checkpoints_whose_files_are_not_plain_weights_are_refused(tiny_model, tmp_path):
    save_adapter(tiny_model(), tmp_path / "adapter")
    quantised = shutil.copytree(tiny_model(), tmp_path / "quantised")
    edit_json(quantised / "config.json", quantization_config={"quant_method": "fp8"})
    reasons = {
        tmp_path / "adapter": "is an adapter",
        quantised: "is quantised",
        as_bin(tiny_model(), tmp_path / "pickled"): "has no safetensors files",
        tiny_model("falcon"): "does not know where the type 'falcon' writes",
    }
    for folder, reason in reasons.items():
        with pytest.raises(sl.SteerlineError, match=reason):
            baker_of(folder)
