"""Other tools' SAEs, against their own libraries. fixtures/saes/write.py made the files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import steerline as sl
from steerline_server.engines.torch.sae_encoder import Encoder
from support.reference import encoded

SAES = Path(__file__).parents[1] / "fixtures" / "saes"
NAMES = sorted(path.parent.name for path in SAES.glob("*/expected.npz"))
CLAMPED_FEATURE = 3  # as in write.py
CLAMPED_VALUE = 2.5
# sparsify's folders are named after what they read. All of SAELens's read resid_pre at layer 2.
SPARSIFY_SITES = {"layers.1": ("resid_post", 1), "layers.3.mlp": ("mlp_out", 3)}
CPU = torch.device("cpu")


def assert_as_its_library(sae, name):
    expected = np.load(SAES / name / "expected.npz")
    encoder = Encoder(sae, CPU)
    x = torch.tensor(expected["x"])  # [states, width]
    assert 0.1 < (expected["features"] > 0).mean() < 0.7
    np.testing.assert_allclose(encoder.encode(x), expected["features"], atol=1e-5)
    np.testing.assert_allclose([encoded(sae, row)[0] for row in expected["x"]], expected["features"], atol=1e-5)
    shift = encoder.clamping_shift(x, torch.full([len(x)], CLAMPED_FEATURE), torch.full([len(x)], CLAMPED_VALUE))
    np.testing.assert_allclose(shift, expected["shift"], atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_features_and_clamps_equal_the_librarys_own(name):
    sae = sl.Sae.load(SAES / name)
    assert len(NAMES) == 11
    assert (sae.site, sae.layer) == SPARSIFY_SITES.get(name, ("resid_pre", 2))
    assert (sae.width, sae.features) == (8, 12)
    assert_as_its_library(sae, name)
    assert sl.Sae.load(SAES / name / "cfg.json").hash == sae.hash


def test_the_hash_that_folders_record_stays_the_same():
    """This SAE's `b_in` is zeros, some of them negative."""
    assert sl.Sae.load(SAES / "no_b_dec").hash == "4a60945d75ca6b7881a695a549b65ae5216669a214896e3b33b8c82299b23bbc"


def gemma_scope(path):
    """Saves the JumpReLU's weights at `path`, with `b_dec` folded in, since Gemma Scope does not subtract it."""
    weights = safetensors.numpy.load_file(SAES / "jumprelu" / "sae_weights.safetensors")
    weights["b_enc"] -= weights["b_dec"] @ weights["W_enc"]
    path.parent.mkdir(parents=True)
    if path.suffix == ".npz":
        np.savez(path, **weights)
    else:
        safetensors.numpy.save_file({name.lower(): array for name, array in weights.items()}, path)
    return path


@pytest.mark.parametrize(
    ("path", "site"),
    [
        (
            "models--google--gemma-scope-2b-pt-res/snapshots/0a/layer_12/width_16k/average_l0_82/params.npz",
            "resid_post",
        ),
        ("gemma-scope-2b-pt-att/layer_12/width_16k/average_l0_82/params.npz", "heads"),
        ("gemma-scope-2-270m-pt/mlp_out/layer_12_width_16k_l0_medium/params.safetensors", "mlp_out"),
        ("gemma-scope-2-270m-pt/attn_out_all/layer_12_width_16k_l0_small/params.safetensors", "heads"),
    ],
)
def test_gemma_scope_s_site_and_layer_are_in_its_path(path, site, tmp_path):
    sae = sl.Sae.load(gemma_scope(tmp_path / path).parent)
    assert (sae.site, sae.layer) == (site, 12)
    assert_as_its_library(sae, "jumprelu")


def test_a_place_that_the_files_lack_must_be_given_and_one_that_they_have_must_agree(tmp_path):
    path = gemma_scope(tmp_path / "moved" / "params.npz")
    with pytest.raises(sl.SteerlineError, match="give its site and layer"):
        sl.Sae.load(path)
    assert sl.Sae.load(path, site="mlp_out", layer=4).layer == 4
    with pytest.raises(sl.SteerlineError, match="its layer is 2, not 4"):
        sl.Sae.load(SAES / "standard", layer=4)
    with pytest.raises(sl.SteerlineError, match="folder of transcoders"):
        sl.Sae.load(gemma_scope(tmp_path / "gemma-scope-2b-pt-transcoders" / "layer_1" / "params.npz"))


def changed(tmp_path, name, config=(), tensors=()):
    """Returns a copy of an SAE's folder, with these settings and tensors added or replaced."""
    folder = shutil.copytree(SAES / name, tmp_path / name)
    stored_config = json.loads((folder / "cfg.json").read_text())
    (folder / "cfg.json").write_text(json.dumps(stored_config | dict(config)))
    [path] = folder.glob("*.safetensors")
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | dict(tensors), path)
    return folder


@pytest.mark.parametrize(
    ("name", "config", "tensors", "cause"),
    [
        ("standard", {"normalize_activations": "expected_average_only_in"}, {}, "factor is not in its files"),
        ("old_topk", {"normalize_activations": True}, {}, "factor is not in its files"),
        ("standard", {"normalize_activations": "covariance_whitening"}, {}, "'covariance_whitening'"),
        ("standard", {"architecture": "matching_pursuit"}, {}, "architecture='matching_pursuit'"),
        ("standard", {"metadata": {"hook_name": "blocks.2.attn.hook_q"}}, {}, "hook_q', which is not among"),
        ("standard", {"metadata": {"hook_name": "blocks.2.attn.hook_z", "hook_head_index": 0}}, {}, "hook_head_index"),
        ("old_topk", {"activation_fn_str": "tanh-relu"}, {}, "activation_fn='tanh-relu'"),
        ("old_topk", {"activation_fn_kwargs": {}}, {}, "its k is 0"),
        ("old_topk", {}, {"scaling_factor": np.full(12, 2.0)}, "'scaling_factor'"),
        ("standard", {}, {"b_enc": np.zeros(1)}, "'b_enc' has the shape"),
        ("standard", {}, {"b_enc": np.full(12, np.nan)}, "NaN"),
        ("standard", {}, {"W_dec": np.zeros(12)}, "'w_dec' has the shape"),
        ("layers.1", {"transcode": True}, {}, "transcode=True"),
        ("layers.1", {}, {"W_skip": np.zeros((8, 8))}, "'w_skip'"),
        ("layers.3.mlp", {"k": 5}, {}, "k of 5 does not fit"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, config, tensors, cause, tmp_path):
    with pytest.raises(sl.SteerlineError, match=cause):
        sl.Sae.load(changed(tmp_path, name, config, tensors))


def test_an_sae_of_a_model_with_centred_weights_centres_its_input(tmp_path):
    config = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    sae = sl.Sae.load(changed(tmp_path, "old_topk", config, {"scaling_factor": np.ones(12)}))
    centred = Encoder(sae, CPU)
    plain = Encoder(sl.Sae.load(SAES / "old_topk"), CPU)
    x = torch.randn(4, 8)
    np.testing.assert_allclose(centred.encode(x + 5), plain.encode(x - x.mean(1, keepdim=True)), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "config", "given", "bos"),
    [
        ("old_topk", {"prepend_bos": True}, None, True),
        ("old_topk", {}, None, True),  # SAELens's own default
        ("old_topk", {"prepend_bos": False}, None, False),
        ("old_topk", {"prepend_bos": True}, False, False),
        ("layers.1", {}, None, False),
    ],
)
def test_an_sae_knows_whether_its_texts_had_a_start_token(name, config, given, bos, tmp_path):
    assert sl.Sae.load(changed(tmp_path, name, config), bos=given).settings.bos is bos


def test_centring_is_left_open_only_where_transformer_lens_may_have_done_it(tmp_path):
    assert sl.Sae.load(SAES / "standard").settings.center is None
    assert sl.Sae.load(SAES / "standard", center=False).settings.center is False
    assert sl.Sae.load(SAES / "layers.1").settings.center is False
    of_heads = changed(tmp_path, "standard", {"metadata": {"hook_name": "blocks.2.attn.hook_z"}})
    assert sl.Sae.load(of_heads).settings.center is False
