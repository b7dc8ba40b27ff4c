"""The recipes, on the real models that they name. That of SAEs needs a trained one, and gets a random one here."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

ROOT = Path(__file__).parents[2]
FEATURES = 12
HIDDEN = 768  # GPT-2's


def write_random_sae(folder):
    """Writes an SAE for GPT-2, with the settings of one of the fixtures."""
    shutil.copytree(ROOT / "tests/fixtures/saes/layers.1", folder)
    shapes = {
        "encoder.weight": (FEATURES, HIDDEN),
        "encoder.bias": FEATURES,
        "W_dec": (FEATURES, HIDDEN),
        "b_dec": HIDDEN,
    }
    # 28 is about the root of the width, so that each direction's length is near 1.
    weights = {name: np.random.default_rng(0).normal(size=shape) / 28 for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "sae.safetensors")


@pytest.mark.parametrize(
    "name",
    [
        "activation_addition",
        "ablate_a_behaviour",
        "suppress_jealousy",
        "indirect_object_heads",
        "indirect_object_circuit",
        "head_probes",
        "probe_transfer",
        "served_monitor",
        "sae_features",
    ],
)
def test_a_recipe_is_short_and_draws_its_picture(name, tmp_path):
    recipe = ROOT / "examples" / f"{name}.py"
    assert len(recipe.read_text().splitlines()) < 50
    assert "torch" not in recipe.read_text()
    sae = tmp_path / "h.1"
    write_random_sae(sae)
    subprocess.run([sys.executable, recipe, "openai-community/gpt2", sae], cwd=tmp_path, check=True)
    assert (tmp_path / f"{name}.png").exists()
    if name == "indirect_object_heads":
        for step in ("stream", "on_answer", "on_repeat", "writing"):
            assert (tmp_path / f"indirect_object_{step}.png").exists()
    if name == "sae_features":
        assert 'class="peak"' in (tmp_path / "sae_features.html").read_text()


def test_the_baked_pirate_replies_in_transformers_as_the_live_one_does(tmp_path):
    recipe = ROOT / "examples/take_a_steer_away.py"
    printed = subprocess.run([sys.executable, recipe], cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    replies = dict(line.split(maxsplit=1) for line in printed.stdout.splitlines()[-3:])
    assert replies["baked"] == replies["live"] != replies["unsteered"]
