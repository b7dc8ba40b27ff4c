"""The many kinds of checkpoint, loaded in this process."""

import os
import shutil

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

import steerline as sl
from steerline_server.engines.checkpoint import digests, find_checkpoint
from steerline_server.engines.torch.models.loading import load_model
from support import tekken
from support.checkpoints import as_bin, assert_same_logits, edit_json, load, plain, retrained, save_adapter, short_ticks  # noqa: F401


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def revision(folder):
    return find_checkpoint(str(folder)).revision


def test_an_adapters_revision_follows_it_and_its_base(folder, tiny_model, tmp_path):
    adapter = tmp_path / "adapter"
    save_adapter(folder, adapter)
    first = revision(adapter)
    assert first.endswith(f"+{revision(folder)}")
    assert find_checkpoint(str(adapter), revision=first).revision == first
    shutil.copy(retrained(folder, tmp_path / "other") / "model.safetensors", folder)
    with pytest.raises(sl.SteerlineError, match="a folder has one revision"):
        find_checkpoint(str(adapter), revision=first)
    second = revision(adapter)
    save_adapter(folder, adapter, r=2)
    assert len({first, second, revision(adapter)}) == 3


def test_an_adapter_brings_its_own_chat_template(folder, tmp_path):
    adapter = tmp_path / "adapter"
    save_adapter(folder, adapter)
    tokenizer = find_checkpoint(str(adapter)).tokenizer
    tokenizer.chat_template = "its own"
    tokenizer.save_pretrained(adapter)
    assert find_checkpoint(str(adapter)).tokenizer.chat_template == "its own"


def test_sharded_weights_load_in_either_format(folder, tmp_path):
    expected = plain(shutil.copytree(folder, tmp_path / "whole"))
    (folder / "model.safetensors").unlink()
    expected.save_pretrained(folder, max_shard_size="200KB")
    assert_same_logits(load(folder), expected)
    index = folder / "model.safetensors.index.json"
    (folder / "pytorch_model.bin.index.json").write_text(index.read_text().replace(".safetensors", ".bin"))
    index.unlink()
    for shard in folder.glob("*.safetensors"):
        torch.save(load_file(shard), shard.with_suffix(".bin"))
        shard.unlink()
    model = load(folder)
    shards = sorted(folder.glob("*.bin"))
    for shard in shards:
        shard.write_bytes(bytes(shard.stat().st_size))
    assert_same_logits(model, expected)
    shards[1].unlink()
    with pytest.raises(sl.SteerlineError, match=f"{shards[1].name} is missing"):
        load(folder)


def test_a_revision_follows_every_byte_that_shapes_results_and_no_other(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_CHUNK_BYTES", 100_000)
    weights = folder / "model.safetensors"
    seen = {revision(folder)}
    for name in ("optimizer.pt", "trainer_state.json", "truth.safetensors", "pytorch_model.bin", "README.md"):
        (folder / name).write_text("{}")
    os.utime(weights, (0, 0))
    assert {revision(folder)} == seen
    for place in (weights.stat().st_size // 2, weights.stat().st_size - 1):
        with weights.open("r+b") as file:
            file.seek(place)
            file.write(b"\x01")
        os.utime(weights, (0, 0))
        seen.add(revision(folder))
    for name in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"):
        (folder / name).write_text((folder / name).read_text() + " ")
        seen.add(revision(folder))
    assert len(seen) == 7

    hashed = set()
    hash_chunk = digests._hash_chunk

    def watched(path, start):
        hashed.add(path)
        return hash_chunk(path, start)

    monkeypatch.setattr(digests, "_hash_chunk", watched)
    assert revision(folder) in seen
    assert hashed and weights not in hashed


def test_files_that_change_between_their_hashing_and_their_loading_are_refused(folder, tmp_path):
    checkpoint = find_checkpoint(str(folder))
    shutil.copy2(retrained(folder, tmp_path / "other") / "model.safetensors", folder)
    with pytest.raises(sl.SteerlineError, match="changed while they were being read"):
        load_model(checkpoint)


@pytest.mark.parametrize("architecture", ["gemma3", "gemma2", "qwen2", "llama", "gpt2", "mistral"])
def test_no_architecture_makes_up_a_tokenizer(architecture, tiny_model, tmp_path):
    shutil.copytree(tiny_model(architecture), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(sl.SteerlineError, match="tokenizer is missing"):
        find_checkpoint(str(tmp_path / "model"))


@pytest.mark.parametrize("with_tokenizer_json", [True, False])
def test_a_folder_with_tekken_json_gives_mistrals_own_tokens(with_tokenizer_json, tiny_model, tmp_path):
    """tests/vllm/test_checkpoints.py expects the same ones where mistral_common is installed, and of that library."""
    folder = tekken.save(tiny_model("mistral"), tmp_path / "model", with_tokenizer_json)
    assert find_checkpoint(str(folder)).tokenizer.encode(tekken.TEXT) == tekken.IDS


@pytest.mark.parametrize("revision", [None, "0" * 40])
def test_a_model_that_is_not_cached_needs_the_hub(revision, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(sl.SteerlineError, match="HF_HUB_OFFLINE is set, and that revision is not in the cache"):
        find_checkpoint("us/model", revision=revision)


class _RunsCode:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_a_bin_file_runs_no_code(folder, tmp_path):
    copy = as_bin(folder, tmp_path / "bin")
    torch.save({"weight": _RunsCode(tmp_path / "ran")}, copy / "pytorch_model.bin")
    with pytest.raises(sl.SteerlineError, match="holds more than tensors"):
        load(copy)
    assert not (tmp_path / "ran").exists()


def _quantised(method):
    return lambda folder: edit_json(folder / "config.json", quantization_config={"quant_method": method, "bits": 4})


def _adapter(**changes):
    def spoil(folder):
        save_adapter(folder, folder)
        edit_json(folder / "adapter_config.json", **changes)

    return spoil


def _adapter_for_other_names(folder):
    save_adapter(folder, folder)
    weights = {
        name.replace(".layers.", ".blocks."): weight.clone()
        for name, weight in load_file(folder / "adapter_model.safetensors").items()
    }
    save_file(weights, folder / "adapter_model.safetensors")


def _adapter_on_quantised_weights(folder):
    save_adapter(folder, folder)
    _quantised("gptq")(folder)


def _adapter_whose_base_is_gone(folder):
    _adapter(base_model_name_or_path="/gone")(folder)
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_quantised("gptq"), "quantised with gptq; install"),
        (_quantised("awq"), "quantised with awq; install"),
        (_quantised("exl2"), "cannot read weights quantised with exl2"),
        (_adapter_on_quantised_weights, "cannot be merged into quantised weights"),
        (_adapter(peft_type="PROMPT_TUNING"), "PROMPT_TUNING, not LoRA"),
        (_adapter(r=8), "adapter does not fit"),
        (_adapter_for_other_names, "adapter does not fit"),
        (_adapter_whose_base_is_gone, "base model '/gone'"),
        (lambda folder: (folder / "model.safetensors").unlink(), "found none of model.safetensors"),
        (lambda folder: os.truncate(folder / "model.safetensors", 100_000), "damaged or incomplete"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=32), "config.json does not fit"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=5), "left random"),
    ],
)
def test_a_bad_checkpoint_is_one_clear_line(spoil, message, folder):
    spoil(folder)
    with pytest.raises(sl.SteerlineError, match=message) as refusal:
        load(folder)
    assert "\n" not in str(refusal.value)
