"""An exported control vector in the real llama.cpp, against the live steer, on SmolLM2-135M in float32."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import transformers as tf

import steerline as sl
from llama_cpp import write_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
LLAMA_SERVER = ROOT / ".tools/llama.cpp/bin/llama-server"
PROMPT = "The old lighthouse keeper told us that"
TOKENS = 12
STEERS = [
    sl.Steer("truth", [1], alpha=3),  # the first layer that llama.cpp can steer
    sl.Steer("truth", "10-14", alpha=2),
    sl.Steer("truth", [20], alpha=-3, site="resid_pre"),
    sl.Steer("truth", [29], alpha=2),  # and the last
]


@contextmanager
def llama_server(model_file, *flags):
    """Yields a function that posts to /completion. The server listens on a socket file, and on no port."""
    with tempfile.TemporaryDirectory() as folder:  # whose path is short enough for a socket
        address = f"{folder}/llama.sock"
        command = [LLAMA_SERVER, "--offline", "--host", address, "--model", model_file, "--ctx-size", "256", *flags]
        command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                while not is_ready(address):
                    assert process.poll() is None
                    time.sleep(0.2)
                yield lambda body: request(address, "POST", "/completion", body)
            finally:
                process.terminate()


def is_ready(address):
    with suppress(OSError):
        return request(address, "GET", "/health").get("status") == "ok"
    return False


def request(address, method, path, body=None):
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(address)
        connection.request(method, path, body and json.dumps(body))
        return json.load(connection.getresponse())


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama.cpp") / "model.gguf"
    weights = tf.AutoModelForCausalLM.from_pretrained(MODEL)
    write_model(weights, tf.AutoTokenizer.from_pretrained(MODEL), path, "float32")
    return path


def test_llama_cpp_gives_the_live_steers_logprobs(model_file, tmp_path):
    control = tmp_path / "control.gguf"
    greedy = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    with sl.launch(MODEL) as model:
        facts = ["Paris is in France.", "Ice is cold.", "Cats have four legs."]
        truth = model.extract(facts, ["Paris is in Peru.", "Ice is hot.", "Cats have six wings."], name="truth") * 0.2
        assert sl.export(model, STEERS, vectors=truth, out=control).kept == pytest.approx(1, abs=1e-3)
        [prompt] = model.tokenize([PROMPT], pieces=True)
        ours = list(model.generate(PROMPT, steers=STEERS, vectors=truth, logprobs=5, **greedy))

        # Each steer matters, so llama.cpp could not pass with one left out or put at another layer.
        text = sl.Prompt(token_ids=[*prompt.token_ids, *(token.token_id for token in ours)])
        on = f"{prompt.count}:"
        for left_out in STEERS:
            others = [steer for steer in STEERS if steer is not left_out]
            without = model.loss([text], on=on, per_token=True, background=others, vectors=truth)["logprob"]
            assert np.abs(without.to_numpy() - [token.logprob for token in ours]).max() > 0.02

    with llama_server(model_file, "--control-vector", control) as complete:
        body = {"prompt": prompt.token_ids, "n_predict": TOKENS, "temperature": 0, "n_probs": 20}
        theirs = complete(body)["completion_probabilities"]

    assert [token["id"] for token in theirs] == [token.token_id for token in ours]
    differences = []
    for our_token, their_token in zip(ours, theirs, strict=True):
        their_logprobs = {candidate["id"]: candidate["logprob"] for candidate in their_token["top_logprobs"]}
        differences += [abs(their_logprobs[token] - logprob) for token, logprob in our_token.top_logprobs.items()]
    print(f"The largest of {len(differences)} differences in logprob is {max(differences):.1e}")
    assert max(differences) < 1e-3
