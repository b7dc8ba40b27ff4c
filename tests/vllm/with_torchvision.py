"""The classes in which checkpoints with a vision tower come. vLLM imports torchvision for them: see the Makefile."""

import pytest
import transformers
from families import assert_family_is_steered
from offline import engine
from running import service

import steerline as sl
from conformance.half_precision import HalfPrecisionConformance
from conformance.scores import Served
from conformance.sites import SITES
from support import vision_models
from support.reference import Reference


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_a_family_is_steered_at_every_site(tiny_model, vectors, tmp_path, family):
    folder = vision_models.save(family, tmp_path, tiny_model(), head_dim=32)
    # vLLM's Gemma 4 would take these out of every distribution.
    transformers.GenerationConfig(suppress_tokens=list(range(200, 384))).save_pretrained(folder)
    assert_family_is_steered(folder, vectors, SITES)


@pytest.fixture(scope="module")
def qwen3_5(tiny_model, tmp_path_factory):
    changes = {"layer_types": ["linear_attention", "full_attention"] * 2}
    changes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}  # as its kernel for a CPU needs
    return vision_models.save("qwen3_5", tmp_path_factory.mktemp("qwen3_5"), tiny_model(), **changes)


def test_linear_attention_in_float32_is_refused_at_the_start(qwen3_5):
    with pytest.raises(sl.SteerlineError, match="only in bfloat16"), engine(qwen3_5, {}):
        pass


class TestQwen35(HalfPrecisionConformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def served(qwen3_5, vectors):
        flags = ["--num-gpu-blocks-override=120", "--max-num-batched-tokens=768"]
        with service(qwen3_5, *flags, server_flags=["--dtype=bfloat16"]) as client:
            assert client.info().sites == SITES
            assert client.info().layers_with("heads") == [1, 3]
            yield Served(client, Reference(qwen3_5), vectors)
