"""Compiled mode, two workers and the other architectures. `make test-vllm-slow` runs this."""

import os
import signal

import psutil
import pytest
from running import AS_IN_GRAPHS, COMPILED, is_alive, service
from suite import Suite

import steerline as sl
from conformance.scores import Served
from support.reference import Reference
from support.serving import serve, until

EAGER = "--enforce-eager"
COMPILE = "--no-enforce-eager"
SETUPS = {
    "tensor-parallel": ("llama", [EAGER, "--tensor-parallel-size=2"]),
    "pipeline-parallel": ("llama", [EAGER, "--pipeline-parallel-size=2"]),
    "tensor-parallel-as-in-graphs": ("llama", [EAGER, "--tensor-parallel-size=2", AS_IN_GRAPHS]),
    "compiled": ("llama", [COMPILE]),
    "compiled-from-the-cache": ("llama", [COMPILE]),
    "compiled-as-in-graphs": ("llama", [COMPILE, AS_IN_GRAPHS]),
    "compiled-transformers": ("llama", [COMPILE, "--model-impl=transformers"]),
    "gemma2": ("gemma2", [EAGER, "--num-gpu-blocks-override=60"]),
    "mistral": ("mistral", [EAGER]),
    "qwen3": ("qwen3", [EAGER]),
    "qwen3-moe": ("qwen3_moe", [EAGER]),
    "qwen3-moe-tensor-parallel": ("qwen3_moe", [EAGER, "--tensor-parallel-size=2"]),
    "mixtral": ("mixtral", [EAGER]),
    "gpt-oss": ("gpt_oss", [EAGER, "--num-gpu-blocks-override=60"]),
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


class TestModes(Suite):
    @pytest.fixture(scope="class", params=SETUPS)
    @staticmethod
    def served(request, tiny_model, vectors, cache):
        architecture, flags = SETUPS[request.param]
        compiled = EAGER not in flags
        environment = (COMPILED | {"VLLM_CACHE_ROOT": str(cache)}) if compiled else None
        with service(tiny_model(architecture), *flags, environment=environment) as client:
            assert client.info().path == ("compiled" if compiled else "eager")
            if compiled:
                assert any(cache.rglob("rank_0_0/model"))
            yield Served(client, Reference(tiny_model(architecture)), vectors, examples=5)


def test_the_server_ends_with_an_error_when_vllm_s_engine_dies(tiny_model):
    with serve(tiny_model(), "--engine=vllm", "--", EAGER) as process:
        [core] = [child for child in psutil.Process(process.pid).children() if "Engine" in child.name()]
        core.kill()
        assert process.wait(60) == 1


def test_ctrl_c_at_a_terminal_lets_a_running_call_finish(tiny_model):
    processes = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}  # so that the worker has one of its own too
    with serve(tiny_model(), "--engine=vllm", env=processes, start_new_session=True) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        with sl.connect(process.address, retry_seconds=0) as client:
            tokens = client.generate([5, 6], max_tokens=900, ignore_eos=True)
            next(tokens)
            os.killpg(process.pid, signal.SIGINT)
            assert len(list(tokens)) == 899
        assert process.wait(60) == 0
    until(lambda: not any(map(is_alive, family)))
