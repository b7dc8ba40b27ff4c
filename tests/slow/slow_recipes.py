"""The recipes, on the real models that they name. That of SAEs needs a trained one, and gets a random one here."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "name", ["activation_addition", "ablate_a_behaviour", "indirect_object_heads", "head_probes", "sae_features"]
)
def test_a_recipe_is_short_and_draws_its_picture(name, tmp_path):
    recipe, sae = (
        TESTS.with_name("examples") / f"{name}.py",
        shutil.copytree(TESTS / "fixtures/saes/layers.1", tmp_path / "h.1"),
    )
    shapes = {"encoder.weight": (12, 768), "encoder.bias": 12, "W_dec": (12, 768), "b_dec": 768}
    weights = {key: np.random.default_rng(0).normal(size=shape) / 28 for key, shape in shapes.items()}
    safetensors.numpy.save_file(weights, sae / "sae.safetensors")
    assert len(recipe.read_text().splitlines()) < 50 and "torch" not in recipe.read_text()
    subprocess.run([sys.executable, recipe, "openai-community/gpt2", sae], cwd=tmp_path, check=True)
    assert (tmp_path / f"{name}.png").exists()
