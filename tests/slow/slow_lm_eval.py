"""lm-evaluation-harness as it is published, on the tasks in examples/lm_eval: each item, beside its own back ends."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from conformance.http_api import PRESETS, write_presets
from support.serving import serve

ROOT = Path(__file__).parents[2]
TASKS = ["everyday_choices", "everyday_perplexity", "everyday_answers"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "PYTHONPATH": str(ROOT / ".tools/lm-eval-0.4.13")}
ITEMS = 12  # of each task


class TaskReplies(NamedTuple):
    """What the model answered to each item of the `TASKS`, in their order."""

    choices: list  # [items, 4 choices, 1, 2]: each choice's logprob, and whether it is the greedy continuation
    perplexity: list  # each text's logprob
    answers: list  # [items, 1, 1]: the generated text


def evaluate(out, back_end, **settings):
    model_args = ",".join(f"{name}={value}" for name, value in settings.items())
    command = [sys.executable, "-m", "lm_eval", "--model", back_end, "--model_args", model_args]
    command += ["--device", "cpu", "--batch_size", "8", "--limit", str(ITEMS)]
    command += ["--include_path", "examples/lm_eval", "--tasks", ",".join(TASKS), "--log_samples", "--output_path", out]
    subprocess.run(command, cwd=ROOT, env=os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(out / "cache")}, check=True)

    def replies(task):
        samples = next(out.rglob(f"samples_{task}_*.jsonl"))
        return [json.loads(line)["resps"] for line in samples.read_bytes().splitlines()]

    return TaskReplies(*map(replies, TASKS))


def write_steer(path, vectors):
    """Writes the preset `everywhere` as the harness's `steered` back end reads it."""
    [steer] = PRESETS["everywhere"]
    hook = {
        "steering_vector": torch.tensor(vectors["a"][1:2]),
        "steering_coefficient": steer["alpha"],
        "action": "add",
        "bias": None,
        "head_index": None,
    }
    torch.save({"layers.1": hook}, path)


def assert_replies_equal(ours, theirs):
    assert np.shape(theirs.choices) == (ITEMS, 4, 1, 2)
    our_logprobs, our_greedy = np.moveaxis(np.array(ours.choices), -1, 0)
    their_logprobs, their_greedy = np.moveaxis(np.array(theirs.choices), -1, 0)
    assert (our_greedy == their_greedy).all()
    np.testing.assert_allclose(our_logprobs.astype(float), their_logprobs.astype(float), atol=1e-3, rtol=0)
    np.testing.assert_allclose(np.array(ours.perplexity, float), np.array(theirs.perplexity, float), atol=1e-3, rtol=0)

    # We send no character that the last token cuts short.
    their_texts = [text.rstrip("\ufffd") for [[text]] in theirs.answers]
    assert [text for [[text]] in ours.answers] == their_texts
    assert len(set(their_texts)) > 1


@pytest.mark.parametrize("steered", [False, True])
def test_each_items_figures_equal_those_of_the_harnesss_own_back_end(tiny_model, vectors, steered, tmp_path):
    model = tiny_model()
    settings = {"pretrained": model, "dtype": "float32", "add_bos_token": False}
    if steered:
        write_steer(tmp_path / "steer.pt", vectors)
        theirs = evaluate(tmp_path / "theirs", "steered", **settings, steer_path=tmp_path / "steer.pt")
    else:
        theirs = evaluate(tmp_path / "theirs", "hf", **settings)
    with serve(model, *write_presets(tmp_path, vectors)) as server:
        ours = evaluate(
            tmp_path / "ours",
            "local-completions",
            model="everywhere" if steered else model,
            max_length=1024,
            base_url=f"{server.url}/completions",
            tokenizer=model,
            tokenizer_backend="huggingface",
        )
    assert_replies_equal(ours, theirs)
