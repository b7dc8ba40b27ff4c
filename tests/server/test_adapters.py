"""LoRA adapters: what merging gives, what rounding keeps of it, and which settings are refused."""

import warnings

import peft
import pytest
import torch
from peft.tuners.lora import Linear

import steerline as sl
from steerline_server.engines.torch.models.rounding import round_stochastically
from support.checkpoints import assert_same_logits, edit_json, in_dtype, load, plain, save_adapter, short_ticks  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:::peft")  # as it saves these adapters
_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.fixture
def adapter(tiny_model, tmp_path):
    save_adapter(tiny_model(), tmp_path)
    return tmp_path


def load_and_record_warnings(folder):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        model = load(folder)
    return model, [str(warning.message) for warning in shown if "peft" in warning.filename]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("llama", {"use_dora": True}),
        ("llama", {"use_dora": True, "target_modules": ["embed_tokens"]}),
        ("llama", {"init_lora_weights": "pissa"}),
        ("llama", {"init_lora_weights": "olora"}),
        ("llama", {"init_lora_weights": "mica"}),
        ("llama", {"kasa_config": {}}),
        ("llama", {"velora_config": {}}),
        ("llama", {"monteclora_config": {}}),
        ("llama", {"use_bdlora": {"target_modules_bd_a": ["q_proj"], "nblocks": 2}, "target_modules": ["q_proj"]}),
        ("qwen2", {"lora_bias": True, "bias": "all", "target_modules": ["q_proj"]}),
        ("gpt2", {}),
        ("gpt_oss", _EXPERTS),
        ("gemma3-vision", {"target_modules": ["q_proj", "down_proj", "attention"]}),
        # Gemma's embedding and head are one weight.
        ("gemma3", {"target_modules": ["lm_head"]}),
        ("gemma3", {"target_modules": ["embed_tokens"]}),
        ("gemma3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3", {"target_modules": ["embed_tokens"], "use_dora": True}),
        ("gemma3", {"modules_to_save": ["lm_head"]}),
        ("gemma3", {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]}),
        ("gemma3", {"trainable_token_indices": [40, 50]}),
        ("gemma3", {"trainable_token_indices": [40, 50], "ensure_weight_tying": True}),
        ("gemma3", {"trainable_token_indices": [40, 50], "target_modules": ["lm_head"]}),
        ("llama", {"vocabulary": 390}),
        ("gemma3", {"vocabulary": 390}),
        ("llama", {"vocabulary": 390, "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
def test_an_adapter_alone_equals_pefts_model_and_warns_of_nothing(architecture, options, tiny_model, tmp_path):
    expected = save_adapter(tiny_model(architecture), tmp_path, **options)
    model, shown = load_and_record_warnings(tmp_path)
    assert_same_logits(model, expected)
    assert shown == []


@pytest.mark.parametrize(
    ("architecture", "dtype", "spread", "options"),
    [
        ("llama", "bfloat16", 3e-4, {}),
        ("llama", "float16", 3e-5, {}),
        ("llama", "bfloat16", 3e-4, {"use_dora": True}),
        ("llama", "bfloat16", 3e-5, {"target_modules": ["embed_tokens"]}),
        ("gpt_oss", "bfloat16", 3e-4, _EXPERTS),
    ],
    ids=str,
)
def test_half_precision_keeps_a_small_update(architecture, dtype, spread, options, tiny_model, tmp_path):
    precision = getattr(torch, dtype)
    base = in_dtype(tiny_model(architecture), tmp_path / "base", precision)
    trained = save_adapter(base, tmp_path / "adapter", spread=spread, **options).merge_and_unload()
    merged = load(tmp_path / "adapter", dtype)
    assert {weight.dtype for weight in merged.parameters()} == {precision}

    before, exact, ours = (
        torch.nn.utils.parameters_to_vector(model.float().parameters()) for model in (plain(base), trained, merged)
    )
    update = exact - before

    def share_kept(weights):
        return ((weights - before) @ update / (update @ update)).item()

    assert share_kept(exact.to(precision).float()) < 0.6  # by rounding to the nearest
    assert share_kept(ours) == pytest.approx(1, abs=0.1)
    assert torch.equal(ours[update == 0], before[update == 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_picks_a_neighbour_is_right_on_average_and_repeats(dtype):
    gap = torch.finfo(dtype).eps  # above 1; below 1 it is half of that
    values = torch.tensor([1 + gap / 8, 1 - gap / 8, -1 - gap * 7 / 8, 1.0, 0.0]).repeat(60_000, 1)
    rounded = round_stochastically(values, dtype, seed=0)
    neighbours = [{1, 1 + gap}, {1 - gap / 2, 1}, {-1 - gap, -1}, {1}, {0}]
    assert [set(column.tolist()) for column in rounded.T] == neighbours
    torch.testing.assert_close(rounded.double().mean(0), values[0].double(), atol=gap / 100, rtol=0)
    assert torch.equal(rounded, round_stochastically(values, dtype, seed=0))


def test_only_the_layer_that_is_being_merged_is_widened(adapter, monkeypatch):
    layers = []
    widened = []
    merge = Linear.merge

    def watched(layer, *args, **named):
        if not layer.merged:
            layers.append(layer.get_base_layer())
            widened.append([seen.weight.dtype for seen in layers].count(torch.float32))
        merge(layer, *args, **named)

    monkeypatch.setattr(Linear, "merge", watched)
    load(adapter, "bfloat16")
    assert widened == [1] * 28  # seven projections in each of four blocks


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_newer_lora": True}, f"sets use_newer_lora, which peft {peft.__version__} would ignore; upgrade"),
        ({"newer_scale": 0}, "sets newer_scale"),
        ({"runtime_config": {"ephemeral_gpu_offload": True}}, "would ignore .*runtime_config"),
        ({"alpha_pattern": {"query": 64}}, "would ignore .*alpha_pattern.*query"),
        ({"target_parameters": ["experts.up"]}, "would ignore .*target_parameters"),
        ({"eva_config": {"rho": 2}}, "would ignore .*eva_config"),
        ({"ensure_weight_tying": True}, "would ignore .*ensure_weight_tying"),
        ({"alora_invocation_tokens": [40, 41]}, "sets alora_invocation_tokens, so it acts only after"),
        ({"arrow_config": {"top_k": 1}}, "sets arrow_config"),
        ({"use_qalora": True}, "sets use_qalora"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "sets layer_replication"),
        ({"init_lora_weights": "lora_ga"}, "init_lora_weights='lora_ga' had changed"),
        ({"init_lora_weights": "pissa_niter_2"}, "init_lora_weights='pissa_niter_2' had changed"),
    ],
    ids=str,
)
def test_a_setting_that_would_be_ignored_or_cannot_be_merged_is_refused_by_name(changes, message, adapter):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(sl.SteerlineError, match=message) as refusal:
        load(adapter)
    assert "\n" not in str(refusal.value)


def test_settings_of_another_peft_that_are_unset_do_no_harm(adapter):
    expected = load(adapter)
    edit_json(adapter / "adapter_config.json", enable_lora=None, merge_weights=False, newer_pattern={})
    model, shown = load_and_record_warnings(adapter)
    assert_same_logits(model, expected)
    assert shown == []


def test_pefts_other_warnings_are_shown(adapter):
    edit_json(adapter / "adapter_config.json", exclude_modules=["nothing"])
    _, [warning] = load_and_record_warnings(adapter)
    assert "no modules were excluded" in warning


def test_an_adapter_whose_training_diverged_is_refused(tiny_model, tmp_path):
    save_adapter(tiny_model(), tmp_path, spread=torch.nan)
    with pytest.raises(sl.SteerlineError, match="NaNs detected"):
        load(tmp_path, "bfloat16")


def test_a_merge_that_runs_out_of_memory_says_so(adapter, monkeypatch):
    monkeypatch.setattr(Linear, "merge", lambda layer, **named: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(sl.SteerlineError, match=r"ran out of memory .* --dtype bfloat16"):
        load(adapter)
