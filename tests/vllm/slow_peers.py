"""Against other people's code, which each test installs for itself. `make test-vllm-slow` runs this."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from offline import engine, generate, random_ids

import steerline as sl

# vllm-lens loads itself into any vLLM that can import it, so it gets a process of its own.
WITH_LENS = """
import json, sys, torch
from vllm import LLM, SamplingParams
from vllm_lens import SteeringVector

model, prompt, cases, out = json.loads(sys.argv[1])
llm = LLM(model, dtype="float32", enforce_eager=True, enable_prefix_caching=False, max_model_len=128)
results = []
for case in cases:
    steering = {"apply_steering_vectors": [SteeringVector(**case | {"activations": torch.tensor(case["activations"])})]}
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5, extra_args=steering)
    [output] = llm.generate({"prompt_token_ids": prompt}, params)
    results.append([{token: top.logprob for token, top in step.items()} for step in output.outputs[0].logprobs])
json.dump(results, open(out, "w"))
"""
WITH_REPENG = """
import sys, numpy
from repeng import ControlVector

read = ControlVector.import_gguf(sys.argv[1])
assert read.model_type == "llama"
numpy.savez(sys.argv[2], **{str(layer): row for layer, row in read.directions.items()})
ControlVector("mistral", {layer: -row for layer, row in read.directions.items()}).export_gguf(sys.argv[3])
"""


def run_with(packages, folder, script, *args):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--ignore-requires-python"]
    subprocess.run([*pip, "--target", folder / "packages", *packages], check=True)
    environment = os.environ | {"PYTHONPATH": str(folder / "packages")}
    subprocess.run([sys.executable, "-c", script, *args], env=environment, check=True)


def test_a_steer_gives_the_numbers_of_its_equivalent_in_vllm_lens(tiny_model, vectors, tmp_path):
    prompt = random_ids(12, seed=0)
    rows = vectors["a"].tolist()
    pairs = [
        (sl.Steer("a", [0, 2], alpha=0.5), {"activations": [rows[0], rows[2]], "layer_indices": [0, 2], "scale": 0.5}),
        (
            sl.Steer("a", [3], alpha=-0.4, scale="relative"),
            {"activations": [rows[3]], "layer_indices": [3], "scale": -0.4, "norm_match": True},
        ),
        (
            sl.Steer("a", [1], positions="4,11"),
            {"activations": [[rows[1]] * 2], "layer_indices": [1], "position_indices": [4, 11]},
        ),
    ]
    asked = json.dumps([str(tiny_model()), prompt, [theirs for _, theirs in pairs], str(tmp_path / "out.json")])
    run_with(["vllm-lens==1.3.0", "zstandard"], tmp_path, WITH_LENS, asked)
    vectors.save(tmp_path / "set.safetensors")
    with engine(tiny_model(), {"vectors": [tmp_path / "set.safetensors"]}) as llm:
        outputs = generate(llm, [(prompt, [ours]) for ours, _ in pairs])
    for output, theirs in zip(outputs, json.loads((tmp_path / "out.json").read_text()), strict=True):
        for our_step, their_step in zip(output.outputs[0].logprobs, theirs, strict=True):
            our_logprobs = {str(token): top.logprob for token, top in our_step.items()}
            assert our_logprobs == pytest.approx(their_step, abs=1e-3)


def test_repeng_reads_our_gguf_and_we_read_its(steerline, vectors, tmp_path):
    ours = tmp_path / "ours.gguf"
    as_they_read_it = tmp_path / "read.npz"
    theirs = tmp_path / "theirs.gguf"
    vectors.save(tmp_path / "set.safetensors")
    converted = steerline("vectors", "convert", tmp_path / "set.safetensors", ours, "--name=a", "--model-hint=llama")
    assert converted.returncode == 0
    packages = ["repeng==0.4.0", "scikit-learn==1.7.2", "joblib==1.5.2", "threadpoolctl==3.6.0"]
    # repeng asks for NumPy 1, for the sake of one name.
    run_with(
        packages, tmp_path, "import numpy; numpy.float_ = numpy.float64" + WITH_REPENG, ours, as_they_read_it, theirs
    )
    read = np.load(as_they_read_it)
    assert list(read) == ["1", "2", "3"]
    np.testing.assert_array_equal([read[layer] for layer in read], vectors["a"][1:])
    np.testing.assert_array_equal(sl.Vectors.load(theirs)["theirs"][1:], -vectors["a"][1:])
