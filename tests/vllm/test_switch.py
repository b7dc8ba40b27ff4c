"""Switching the plugin on, leaving it off, and what it refuses at start-up."""

import pytest
import torch
from offline import engine, generate, random_ids
from running import BLOCK
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError

import steerline as sl
import vllm
from support.checkpoints import in_dtype

ON = {"steerline": {}}


def config(model, **options):
    return EngineArgs(str(model), dtype="float32", **options).create_engine_config()


def is_hooked(llm):
    [worker] = llm.collective_rpc(lambda worker: worker)
    return any(hasattr(module, "steerline") for module in worker.get_model().modules())


def test_left_off_it_refuses_steers_and_plain_requests_get_the_very_same_numbers(tiny_model, vectors, tmp_path):
    vectors.save(tmp_path / "set.safetensors")
    plain = (random_ids(BLOCK + 9, 0), [])
    steered = (random_ids(7, 1), [sl.Steer("a", "all")])
    unsteered = (random_ids(7, 1), [])
    # This one comes first, so that the other shows that the refusal does not spread to a process's other engines.
    with engine(tiny_model(), dtype="bfloat16") as llm:
        assert not is_hooked(llm)
        with pytest.raises(VLLMValidationError, match=r'unsteered; add .* additional_config=\{"steerline": \{\}\}'):
            generate(llm, [plain, steered])
        plain_off, unsteered_off = (output.outputs[0].logprobs for output in generate(llm, [plain, unsteered]))
    with engine(tiny_model(), {"vectors": [tmp_path / "set.safetensors"]}, dtype="bfloat16") as llm:
        assert is_hooked(llm)
        plain_on, steered_on = (output.outputs[0].logprobs for output in generate(llm, [plain, steered]))
    assert plain_on == plain_off
    assert steered_on != unsteered_off


def test_left_off_it_leaves_the_configuration_alone(tiny_model):
    off = config(tiny_model(), speculative_config={"method": "ngram", "num_speculative_tokens": 2})
    assert (off.additional_config, off.scheduler_config.scheduler_cls) == ({}, None)
    assert off.parallel_config.worker_cls.startswith("vllm.")


def test_switched_on_it_makes_float32_a_cpus_default(tiny_model, tmp_path):
    folder = str(in_dtype(tiny_model(), tmp_path / "model", torch.bfloat16))
    settings = [{"additional_config": ON}, {"additional_config": ON, "dtype": "bfloat16"}, {}]
    dtypes = [EngineArgs(folder, **setting).create_engine_config().model_config.dtype for setting in settings]
    assert dtypes == [torch.float32, torch.bfloat16, torch.bfloat16]


def test_the_compile_cache_s_key_differs_with_whatever_shapes_our_part_of_the_graph(tiny_model):
    settings = [
        {},
        ON,
        {"steerline": {"max_steers": 2}},
        {"steerline": {"sites": ["heads"]}},
        {"steerline": {"_reads": True}},
    ]
    hashes = {config(tiny_model(), additional_config=setting).compute_hash() for setting in settings}
    assert len(hashes) == len(settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding"),
        ({"data_parallel_size": 2, "data_parallel_address": "127.0.0.1"}, "data parallelism"),
        ({"cpu_offload_gb": 1}, "weight offloading"),
        ({"runner": "pooling"}, "a pooling model"),
        ({"additional_config": {"steerline": True}}, "is an object"),
        ({"additional_config": {"steerline": {"vector": []}}}, "may have vectors"),
        ({"additional_config": {"steerline": {"vectors": "a.gguf"}}}, "a list of files"),
        ({"additional_config": {"steerline": {"vectors": [3]}}}, "a list of files"),
        ({"additional_config": {"steerline": {"sites": "heads"}}}, "a list of sites"),
        ({"additional_config": {"steerline": {"sites": ["q"]}}}, "has no site 'q'; its sites are resid_pre, heads"),
        ({"additional_config": {"steerline": {"max_effects": 15}}}, "at least 16"),
        ({"additional_config": {"steerline": {"max_steers": 0}}}, "max_steers .* at least 1"),
        ({"additional_config": {"steerline": {"max_read_tokens": "64"}}}, "max_read_tokens must be a whole number"),
    ],
)
def test_an_unsupported_mode_or_a_bad_option_is_refused_by_name(tiny_model, options, message):
    with pytest.raises(sl.SteerlineError, match=message):
        config(tiny_model(), **({"additional_config": ON} | options))


def test_an_unsupported_version_is_refused_by_name(tiny_model, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.31.2")
    with pytest.raises(sl.SteerlineError, match=r"this is 0\.31\.2"):
        config(tiny_model(), additional_config=ON)


def test_vectors_of_another_width_are_refused_at_start_up(tiny_model, tmp_path):
    sl.Vectors({"wide": {1: [1.0] * 65}}).save(tmp_path / "wide.safetensors")
    with (
        pytest.raises(sl.SteerlineError, match=r"width 65.*another model"),
        engine(tiny_model(), {"vectors": [tmp_path / "wide.safetensors"]}),
    ):
        pass


def test_only_the_sites_that_are_switched_on_have_hooks_or_take_steers(tiny_model):
    with engine(tiny_model(), {"sites": ["mlp_out"]}) as llm:
        [worker] = llm.collective_rpc(lambda worker: worker)
        hooked = {name for name, module in worker.get_model().named_modules() if hasattr(module, "steerline")}
        assert hooked == {f"model.layers.{layer}{part}" for layer in range(4) for part in ("", ".mlp")}
        generate(llm, [([5, 6], [sl.Steer(layers=[1], site="mlp_out", op="zero")])])
        with pytest.raises(VLLMValidationError, match="steer 0: the site 'heads' is switched off; add 'heads' to"):
            generate(llm, [([5, 6], [sl.Steer(layers=[1], site="heads", op="zero")])])
