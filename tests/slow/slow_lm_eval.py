"""lm-evaluation-harness as it is published, on the tasks in examples/lm_eval: each item, beside its own back ends."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from conformance.http_api import PRESETS, write_presets
from support.serving import serve

ROOT = Path(__file__).parents[2]
TASKS = ["everyday_choices", "everyday_perplexity", "everyday_answers"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "PYTHONPATH": str(ROOT / ".tools/lm-eval-0.4.13")}


def evaluate(out, back_end, **settings):
    """Each task's replies."""
    command = [sys.executable, "-m", "lm_eval", "--model", back_end, "--device", "cpu", "--batch_size", "8"]
    command += ["--model_args", ",".join(f"{name}={value}" for name, value in settings.items()), "--limit", "12"]
    command += ["--include_path", "examples/lm_eval", "--tasks", ",".join(TASKS), "--log_samples", "--output_path", out]
    subprocess.run(command, cwd=ROOT, env=os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(out / "cache")}, check=True)
    files = (next(out.rglob(f"samples_{task}_*.jsonl")) for task in TASKS)
    return [[json.loads(line)["resps"] for line in file.read_bytes().splitlines()] for file in files]


@pytest.mark.parametrize("steered", [False, True])
def test_each_items_figures_equal_those_of_the_harnesss_own_back_end(tiny_model, vectors, steered, tmp_path):
    [steer], model = PRESETS["everywhere"], tiny_model()
    own = {"pretrained": model, "dtype": "float32", "add_bos_token": False}
    if steered:
        hook = {"steering_vector": torch.tensor(vectors["a"][1:2]), "steering_coefficient": steer["alpha"]}
        hook |= {"action": "add", "bias": None, "head_index": None}
        torch.save({"layers.1": hook}, own.setdefault("steer_path", tmp_path / "steer.pt"))
    choices, rolling, texts = evaluate(tmp_path / "theirs", "steered" if steered else "hf", **own)
    with serve(model, *write_presets(tmp_path, vectors)) as server:
        asked = {"base_url": f"{server.url}/completions", "tokenizer": model, "tokenizer_backend": "huggingface"}
        name = "everywhere" if steered else model
        ours = evaluate(tmp_path / "ours", "local-completions", model=name, max_length=1024, **asked)
    ours[0], choices = np.array(ours[0]), np.array(choices)
    assert choices.shape == (12, 4, 1, 2) and (ours[0][..., 1] == choices[..., 1]).all()
    np.testing.assert_allclose(ours[0][..., 0].astype(float), choices[..., 0].astype(float), atol=1e-3, rtol=0)
    np.testing.assert_allclose(np.array(ours[1], float), np.array(rolling, float), atol=1e-3, rtol=0)
    whole = [[[text.rstrip("\ufffd")]] for [[text]] in texts]  # we send no character that the last token cuts short
    assert ours[2] == whole and len({str(text) for text in whole}) > 1
