"""The dtype that a model gets by default, and what is said when it does not fit in that."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import steerline as sl
from steerline_server import host_memory
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.torch.models.loading import default_dtype
from support.checkpoints import as_bin, edit_json, in_dtype, load, short_ticks  # noqa: F401


@pytest.fixture
def on_gpu(monkeypatch):
    """Gives the default for a folder on a CUDA device of some generation, which need not be there."""

    def choose(folder, capability=(9, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return default_dtype(find_checkpoint(str(folder)), torch.device("cuda"))

    return choose


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cpu_computes_in_float32_whatever_units_it_has(dtype, tiny_model, tmp_path, monkeypatch):
    folder = in_dtype(tiny_model("gemma3-vision"), tmp_path / "model", dtype)
    features = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert {weight.dtype for weight in load(folder, dtype=None).parameters()} == {torch.float32}


def test_a_gpu_takes_a_dtype_that_only_the_text_configuration_names(on_gpu, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gemma3-vision"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", dtype=None, text_config=text | {"dtype": "bfloat16"})
    assert on_gpu(folder) == "bfloat16"
    assert on_gpu(folder, capability=(7, 5)) == "float32"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_gpu_takes_the_dtype_of_most_weights_where_none_is_named(dtype, on_gpu, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    edit_json(folder / "config.json", dtype=None)
    weights = load_file(folder / "model.safetensors")
    weights = {name: weight.to(getattr(torch, dtype)) for name, weight in weights.items()}
    # As in gpt-oss, most of the bytes are quantised. And a few small tensors, here the first, are wider.
    weights["experts.blocks"] = torch.zeros(1 << 20, dtype=torch.uint8)
    weights["a_log"] = torch.zeros(8)
    save_file(weights, folder / "model.safetensors")
    assert on_gpu(folder) == dtype
    assert on_gpu(as_bin(folder, tmp_path / "bin")) == dtype


def test_a_model_that_fits_its_container_only_in_half_precision_names_the_flag(tiny_model, tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(host_memory, "_CONTAINER_LIMITS", [limit])
    weights = (tiny_model() / "model.safetensors").stat().st_size
    limit.write_text(f"{weights * 3 // 4}\n")
    with pytest.raises(sl.SteerlineError, match=r"too little memory: .* in float32, .*; use --dtype bfloat16"):
        load(tiny_model(), dtype=None)
    assert load(tiny_model(), "bfloat16").dtype == torch.bfloat16
    limit.write_text(f"{weights // 4}\n")
    with pytest.raises(sl.SteerlineError, match="; use a smaller model"):
        load(tiny_model(), "bfloat16")
    limit.write_text("max\n")
    assert load(tiny_model()).dtype == torch.float32
