"""Inspect and LiteLLM as they are published. Each runs in a process of its own, from the script in clients/."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import steerline as sl
from conformance.http_api import PRESETS, write_presets
from support import scripted
from support.serving import serve

TOOLS_FOLDER = Path(__file__).parents[2] / ".tools"
QUESTION = "Does it rain in Norway?"
AGENT = {"cities": ["Tromsø", "Oslo"], "reasoning": [scripted.REASONING], "answer": scripted.ANSWER}
# LiteLLM downloads these tables unless it is told to use its own copies. Neither package reports usage unless a
# variable or a .env file asks it to, so each gets an empty home and none of the caller's variables.
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
    "PYTHON_DOTENV_DISABLED": "1",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="module")
def run_client(tiny_model, vectors, tmp_path_factory):
    """`run_client(script, package)` returns what the script observed."""
    folder = tmp_path_factory.mktemp("clients")
    agent_model = scripted.save(folder / "scripted")
    with (
        serve(agent_model, "--http-port", 0) as agent_server,
        serve(tiny_model(), *write_presets(folder, vectors)) as steered_server,
    ):
        setup = {
            "scripted": {"url": agent_server.url, "model": str(agent_model)},
            "steered": {"url": steered_server.url, "model": "everywhere"},
            "question": QUESTION,
            "tools": scripted.TOOLS,
        }

        def run(script, package):
            home = tmp_path_factory.mktemp("home")
            paths = {"HOME": str(home), "PATH": os.environ["PATH"], "PYTHONPATH": str(TOOLS_FOLDER / package)}
            command = [sys.executable, Path(__file__).with_name("clients") / script, json.dumps(setup)]
            subprocess.run(command, cwd=home, env=OFFLINE | paths, check=True)
            observed = json.loads((home / "observed.json").read_text())
            assert observed["refused"] == []
            return observed

        yield run


@pytest.fixture(scope="module")
def inspect(run_client):
    return run_client("with_inspect.py", "inspect-ai-0.3.299")


@pytest.fixture(scope="module")
def litellm(run_client):
    return run_client("with_litellm.py", "litellm-1.115.1")


@pytest.fixture(scope="module")
def expected_logprobs(reference, vectors):
    """Returns the steered logprobs of the chat's tokens after the first, and then that of the likeliest next token."""
    chat = [{"role": "user", "content": QUESTION}]
    ids = reference.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    steers = [sl.Steer(**steer) for steer in PRESETS["everywhere"]]
    logprobs = reference.run(ids, len(ids), steers, vectors).logprobs
    next_ids = [*ids[1:], logprobs[-1].argmax()]
    return logprobs[np.arange(len(ids)), next_ids]


@pytest.mark.parametrize("provider", ["openai-api/steerline", "vllm"])
class TestInspect:
    @pytest.mark.parametrize("way", ["agent", "streamed agent"])
    def test_an_agent_evaluation_calls_its_tools_and_is_scored(self, inspect, provider, way):
        assert inspect[provider][way] == AGENT | {"accuracy": 1}

    def test_too_long_a_prompt_is_a_stop_reason(self, inspect, provider):
        assert inspect[provider]["too long"] == "model_length"


def test_inspect_reads_a_presets_prompt_logprobs(inspect, expected_logprobs):
    assert inspect["logprobs"] == pytest.approx(expected_logprobs, abs=1e-3)


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
class TestLiteLlm:
    @pytest.mark.parametrize("way", ["agent", "streamed agent"])
    def test_an_agent_calls_tools_and_answers_from_their_results(self, litellm, provider, way):
        assert litellm[provider][way] == AGENT

    def test_too_long_a_prompt_is_the_error_that_its_fallbacks_act_on(self, litellm, provider):
        assert litellm[provider]["too long"] == "ContextWindowExceededError"

    def test_a_preset_is_a_model(self, litellm, provider, expected_logprobs):
        assert litellm[provider]["logprob"] == pytest.approx(expected_logprobs[-1], abs=1e-3)
