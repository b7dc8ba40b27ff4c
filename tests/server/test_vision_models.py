"""Models with a vision tower, and their adapters, which are trained on the class that has it."""

import functools
import json
import re

import numpy as np
import pytest
import transformers as tf
from safetensors.torch import load_file, save_file

import steerline as sl
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.readouts.states import StateValues
from steerline_server.engines.torch.models.model_class import ONLY_WITH_TOWER, WITH_OR_WITHOUT_TOWER
from support import vision_models
from support.checkpoints import assert_same_logits, edit_json, load, save_adapter, short_ticks  # noqa: F401
from support.in_process import InProcess, assert_greedy, reference_logprobs
from support.reference import Reference, assert_states_equal

pytestmark = pytest.mark.filterwarnings("ignore:::peft")  # as it saves these adapters
WITH_TOWER = tf.AutoModelForImageTextToText
PROMPTS = [list(range(30, 42)), [0, 40, 41]]
CHOICES = [[50], [51, 52]]
STEERS = [sl.Steer("a", [1], alpha=0.5, scale="relative")]


class PeftReference(Reference):
    """The reference, on peft's unmerged model."""

    def __init__(self, model):
        self.model = model
        self.layers = model.get_decoder().layers


@pytest.fixture(scope="module")
def base(tiny_model, tmp_path_factory):
    return functools.cache(lambda name: vision_models.save(name, tmp_path_factory.mktemp(name), tiny_model()))


@pytest.mark.parametrize("name", ONLY_WITH_TOWER + WITH_OR_WITHOUT_TOWER)
def test_an_adapted_model_scores_reads_and_generates_as_pefts_does(name, base, vectors, tmp_path):
    reference = PeftReference(save_adapter(base(name), tmp_path, auto=WITH_TOWER))
    served = InProcess(tmp_path, vectors)
    outputs = served.run([served.item(prompt, [STEERS], CHOICES, layers=[2]) for prompt in PROMPTS])
    # These come after a padded batch, since Qwen's models can keep positions from one pass to the next.
    generations = served.generate([served.generation(prompt, STEERS, count=3) for prompt in PROMPTS])
    for prompt, output, tokens in zip(PROMPTS, outputs, generations, strict=True):
        expected = reference_logprobs(reference, prompt, CHOICES, STEERS, vectors)
        np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs[0], expected, atol=1e-3, rtol=0)
        assert_states_equal(output.of(StateValues).values[:, 0], reference.states(prompt, STEERS, vectors)[2])
        assert_greedy(reference, prompt, STEERS, vectors, tokens)


def test_a_model_that_has_no_causal_class_loads_without_an_adapter_too(base):
    assert_same_logits(load(base("mistral3")), WITH_TOWER.from_pretrained(base("mistral3")))


def test_an_adapter_that_was_trained_without_the_tower_loads_without_it(base, tmp_path):
    expected = save_adapter(base("qwen3_5"), tmp_path)
    model = load(tmp_path)
    assert isinstance(model, tf.Qwen3_5ForCausalLM)
    assert_same_logits(model, expected)


def _as_llava_was(path):
    path = re.sub(r"^model\.language_model\.", "language_model.model.", path)
    path = re.sub(r"^lm_head", "language_model.lm_head", path)
    return path.removeprefix("model.")


def _as_gemma_was(path):
    return _as_llava_was(path).replace("vision_tower.", "vision_tower.vision_model.")


def _as_qwen_was(path):
    return path.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


@pytest.mark.parametrize(
    ("name", "old_path"), [("mistral3", _as_llava_was), ("gemma3", _as_gemma_was), ("qwen2_5_vl", _as_qwen_was)]
)
def test_an_adapter_from_before_transformers_moved_the_modules_loads(name, old_path, base, tmp_path):
    targets = ["q_proj", "qkv", "model.language_model.layers.1.mlp.up_proj"]
    saved_whole = ["embed_tokens", "lm_head"]
    expected = save_adapter(
        base(name), tmp_path, vocabulary=390, auto=WITH_TOWER, target_modules=targets, modules_to_save=saved_whole
    )
    prefix = "base_model.model."
    weights = load_file(tmp_path / "adapter_model.safetensors")
    old_weights = {prefix + old_path(key.removeprefix(prefix)): weight.clone() for key, weight in weights.items()}
    save_file(old_weights, tmp_path / "adapter_model.safetensors")
    targets = json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]
    edit_json(tmp_path / "adapter_config.json", target_modules=[old_path(target) for target in targets])
    assert_same_logits(load(tmp_path), expected)
