"""Models as users have them, on vLLM."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from running import service
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

import steerline as sl
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.vllm.client import start
from steerline_server.engines.vllm.client.start import engine_config, merged
from steerline_server.tokenization.tokens import Tokenizer
from support import tekken, tiny, vision_models
from support.checkpoints import edit_json, in_dtype, logprob, plain, save_adapter, served_logprob, short_ticks  # noqa: F401


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def default_config(folder):
    return engine_config(find_checkpoint(str(folder)), dtype=None, max_steers=4, flags=[])


@pytest.mark.not_in_ci
def test_an_adapter_is_merged_and_the_files_can_then_go(folder, tiny_model, tmp_path):
    expected = pytest.approx(logprob(save_adapter(tiny_model(), folder)), abs=1e-4)
    assert logprob(plain(tiny_model())) != expected
    revision = find_checkpoint(str(folder)).revision
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = {"TMPDIR": str(scratch), "VLLM_RPC_BASE_PATH": "/tmp"}
    with service(folder, "--enforce-eager", environment=environment) as client:
        assert (client.info().model, client.info().revision) == (str(folder), revision)
        assert not list(scratch.rglob("*.safetensors"))
        (folder / "model.safetensors").write_bytes(b"")
        assert served_logprob(client, folder) == expected


def test_a_merged_model_with_a_tower_is_whole_with_its_processors_settings(tiny_model, tmp_path):
    base = vision_models.save("qwen3_5", tmp_path / "base", tiny_model())
    (base / "preprocessor_config.json").write_text("{}")
    expected = save_adapter(base, tmp_path / "adapter", auto=tf.AutoModelForImageTextToText)
    with merged(find_checkpoint(str(tmp_path / "adapter")), None) as saved:
        assert saved.base.has("preprocessor_config.json")
        assert logprob(plain(saved.name)) == pytest.approx(logprob(expected), abs=1e-4)


def test_a_hub_model_is_read_at_the_recorded_commit():
    checkpoint = find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", revision="main")
    model = engine_config(checkpoint, dtype=None, max_steers=4, flags=[]).model_config
    assert model.revision == model.tokenizer_revision == checkpoint.revision != "main"


def test_weights_that_the_revision_does_not_cover_are_refused(folder):
    shutil.copy(folder / "model.safetensors", folder / "older.safetensors")
    with pytest.raises(sl.SteerlineError, match=r"would read older\.safetensors"):
        default_config(folder)


def test_a_quantisation_that_vllm_lacks_is_one_line(folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "exl2"})
    with pytest.raises(sl.SteerlineError, match="unquantised") as refusal:
        default_config(folder)
    assert "\n" not in str(refusal.value)


def test_the_default_dtype_is_float32_on_a_cpu_and_that_of_the_weights_on_a_gpu(tiny_model, tmp_path, monkeypatch):
    folder = in_dtype(tiny_model(), tmp_path / "model", torch.bfloat16)
    assert default_config(folder).model_config.dtype == torch.float32
    edit_json(folder / "config.json", dtype=None)
    gpu = SimpleNamespace(is_cpu=lambda: False, supported_dtypes=[torch.bfloat16, torch.float16, torch.float32])
    monkeypatch.setattr(start, "current_platform", gpu)
    assert default_config(folder).model_config.dtype == torch.bfloat16


def test_a_model_that_does_not_fit_in_float32_names_the_flag(folder):
    edit_json(folder / "config.json", intermediate_size=10**11)
    with pytest.raises(sl.SteerlineError, match=r"too little memory: .*; use --dtype bfloat16"):
        default_config(folder)


@pytest.mark.parametrize("with_tokenizer_json", [True, False])
def test_a_folder_with_tekken_json_loads_beside_mistral_common_with_its_tokens(
    with_tokenizer_json, tiny_model, tmp_path
):
    folder = tekken.save(tiny_model("mistral"), tmp_path / "model", with_tokenizer_json)
    assert Tekkenizer.from_file(folder / "tekken.json").encode(tekken.TEXT, bos=True, eos=False) == tekken.IDS
    checkpoint = find_checkpoint(str(folder))
    tokenizer = Tokenizer(checkpoint.tokenizer, tiny.VOCABULARY, tiny.MAX_TOKENS, checkpoint.stop_tokens)
    ids, _ = tokenizer.encode(sl.Prompt(tekken.TEXT))
    assert list(ids) == tekken.IDS


def test_vllm_is_kept_from_mistrals_own_files(folder):
    config = default_config(folder)
    model = config.model_config
    assert model.config_format == model.tokenizer_mode == config.load_config.load_format == "hf"


def test_the_first_runner_has_the_private_methods_that_the_plugin_replaces():
    """vLLM has no public hook at either place, and assigning to a name that has gone would raise nothing."""
    assert callable(CPUModelRunner._prepare_inputs)
    assert callable(CPUModelRunner._zero_block_ids)
