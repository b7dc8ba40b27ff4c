"""The classes in which real checkpoints with a vision tower come. vLLM imports torchvision for them."""

import pytest
from families import assert_family_is_steered

from conformance.sites import SITES
from support import vision_models


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_5"])
def test_a_family_is_steered_at_every_site(tiny_model, vectors, tmp_path, family):
    folder = vision_models.save(family, tmp_path, tiny_model())
    assert_family_is_steered(folder, vectors, SITES)
