"""Attention, direct effects and patches of q, k and v on GPT-2, against TransformerLens in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import steerline as sl

TRANSFORMER_LENS = Path(__file__).parents[2] / ".tools/transformer-lens-4.5.0"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
MODEL = "openai-community/gpt2"
# The two texts of a pair differ at an early name and at the repeated one, so that keys and values both matter.
SOURCES = [
    "After Anna and Peter reached the station, Peter handed a ticket to",
    "When Tom and Laura left the theatre, Tom gave an umbrella to",
]
PROMPTS = [
    "After Peter and Anna reached the station, Anna handed a ticket to",
    "When Laura and Tom left the theatre, Laura gave an umbrella to",
]
CHOICES = [[" Anna", " Peter"], [" Laura", " Tom"]]
PATCHED_LAYERS = [0, 5, 8, 9]
LOGIT_TOLERANCE = 2e-4  # GPT-2's logits are near -100, where float32's steps are 8e-6


def with_choices(texts):
    return [sl.Prompt(text, choices=choices) for text, choices in zip(texts, CHOICES, strict=True)]


@pytest.fixture(scope="module")
def gpt2():
    with sl.launch(MODEL, dtype="float32") as client:
        yield client


@pytest.fixture(scope="module")
def theirs(gpt2, tmp_path_factory):
    """TransformerLens's answers, by name. It runs offline, on the copy of the model that `gpt2` has fetched."""
    folder = tmp_path_factory.mktemp("transformer_lens")
    setup = {"model": MODEL, "prompts": PROMPTS, "sources": SOURCES, "choices": CHOICES}
    setup["patched_layers"] = PATCHED_LAYERS
    command = [sys.executable, Path(__file__).with_name("clients") / "with_transformer_lens.py", json.dumps(setup)]
    subprocess.run(command, cwd=folder, env=os.environ | OFFLINE | {"PYTHONPATH": str(TRANSFORMER_LENS)}, check=True)
    return dict(np.load(folder / "observed.npz"))


def test_every_heads_pattern(gpt2, theirs):
    ours = np.zeros_like(theirs["patterns"])
    for row in gpt2.attention(SOURCES, positions="all").iter_rows(named=True):
        ours[row["layer"], row["row"], row["head"], row["position"], : row["position"] + 1] = row["weights"]
    np.testing.assert_allclose(ours, theirs["patterns"], atol=2e-5, rtol=0)


def test_direct_effects(gpt2, theirs):
    parts = gpt2.logit_attribution(with_choices(SOURCES)).sort("row", "layer", "head")
    for site in ("resid_pre", "heads", "mlp_out"):
        ours = parts.filter(site=site)["effect"].to_numpy().reshape(len(SOURCES), -1)
        np.testing.assert_allclose(ours, theirs[site], atol=LOGIT_TOLERANCE, rtol=0, err_msg=site)
    whole = [parts.filter(row=row)["effect"].sum() for row in range(len(SOURCES))]
    np.testing.assert_allclose(whole, theirs["logit_difference"], atol=LOGIT_TOLERANCE, rtol=0)


@pytest.mark.parametrize("site", "qkv")
def test_patching_each_head(gpt2, theirs, site):
    table = gpt2.patch(with_choices(PROMPTS), SOURCES, site=site, by="layer,head", layers=PATCHED_LAYERS)
    logprobs = np.stack(table.filter(run="patched").sort("row", "layer", "head")["logprobs"])  # [runs, choices]
    ours = (logprobs[:, 0] - logprobs[:, 1]).reshape(len(PROMPTS), -1)
    assert np.ptp(theirs[site], axis=1).min() > 100 * LOGIT_TOLERANCE  # or the patches would show nothing
    np.testing.assert_allclose(ours, theirs[site], atol=LOGIT_TOLERANCE, rtol=0)
