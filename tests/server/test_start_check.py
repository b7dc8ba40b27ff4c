"""The check at the start allows what a model's own rounding explains, and nothing else."""

import shutil
from dataclasses import replace

import pytest

import steerline as sl
from steerline_server.engines.torch.models.architectures import CannotShare, family_of, site_candidates
from steerline_server.engines.torch.models.float32_stream import keep_stream_in_float32
from steerline_server.engines.torch.models.site_trial import find_sites
from steerline_server.engines.torch.shared import block_check
from steerline_server.engines.torch.shared.decoder import Decoder
from support import tiny
from support.checkpoints import load, plain, short_ticks  # noqa: F401
from support.in_process import InProcess
from support.peculiarities import IGNORED, WIDE, reference_that_ignores


def with_large_biases(folder, copy, size):
    """Saves a copy whose q and k have one large bias in each head, as Qwen2.5's and Pythia's have."""
    shutil.copytree(folder, copy)
    model = plain(folder)
    for block in model.model.layers:
        for projection in (block.self_attn.q_proj, block.self_attn.k_proj):
            projection.bias.data[7 :: model.config.head_dim] = size  # where the rotary embedding turns slowest
    model.save_pretrained(copy)
    return copy


@pytest.mark.parametrize(("dtype", "bias"), [("bfloat16", 150), ("float16", 1000)])
def test_large_attention_scores_do_not_keep_a_model_from_sharing_work(dtype, bias, tiny_model, tmp_path):
    """transformers' eager attention would round these scores to multiples of 32 in bfloat16, and overflow float16."""
    folder = with_large_biases(tiny_model("qwen2"), tmp_path / "model", bias)
    assert InProcess(folder, None, dtype).info.path_reason == ""


def test_a_model_that_magnifies_rounding_shares_work_once_that_is_measured(tiny_model, tmp_path, monkeypatch):
    folder = with_large_biases(tiny_model("qwen2"), tmp_path / "model", 1000)
    assert InProcess(folder, None).info.path_reason == ""
    monkeypatch.setattr(block_check, "_is_rounding", lambda *_: False)
    assert "does something that we do not understand" in InProcess(folder, None).info.path_reason


def windows_when_ignoring(ignored, windows):
    """Returns the windows of a decoder that ignores this. The check gives a decoder its windows, not the config."""
    if ignored == WIDE:
        return [None] * len(windows)
    if isinstance(ignored, dict) and "layer_types" in ignored:
        return [max(filter(None, windows))] * len(windows)
    return windows


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", IGNORED)
def test_a_decoder_that_ignores_a_peculiarity_fails_the_check(name, dtype, tiny_model, monkeypatch):
    for ignored in IGNORED[name]:
        model = load(tiny_model(name), dtype)
        wrong = reference_that_ignores(tiny_model(name), ignored, model.dtype).model
        if dtype != "float32":
            keep_stream_in_float32(model)
            keep_stream_in_float32(wrong)

        def wrong_decoder(_, family, sites, windows, wrong=wrong, ignored=ignored):
            if name in ("qwen3", "gemma3-vision"):  # whose norms, once removed, cannot be swapped for kernels
                family = replace(family, llama_parts=False)
            return Decoder(wrong, family, sites, windows_when_ignoring(ignored, windows))

        monkeypatch.setattr(block_check, "Decoder", wrong_decoder)
        with pytest.raises(CannotShare, match="does something that we do not understand"):
            block_check.checked_decoder(model, family_of(model), find_sites(model, site_candidates(model)))


def test_a_model_that_overflows_float16_is_refused_with_the_flag(tmp_path):
    tiny.save("granite", tmp_path, embedding_multiplier=1e6)
    with pytest.raises(sl.SteerlineError, match="not finite in float16; use --dtype bfloat16"):
        InProcess(tmp_path, None, "float16")
    assert InProcess(tmp_path, None, "bfloat16").info.path == "shared"
