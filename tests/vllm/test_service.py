"""The vLLM engine against the reference, through a real server."""

import pytest
from running import V2, service

from conformance import Conformance, Served
from reference import Reference

SETUPS = {
    "llama": ("llama", [], None),
    "gemma3": ("gemma3", ["--num-gpu-blocks-override=60"], None),
    # From 0.35 on, vLLM has only the second runner, and runs Llama and Qwen2 on transformers' code.
    "qwen2-transformers-v2": ("qwen2", ["--model-impl=transformers"], V2),
}


class TestEager(Conformance):
    @pytest.fixture(scope="class", params=SETUPS)
    @staticmethod
    def served(request, tiny_model, vectors):
        architecture, flags, environment = SETUPS[request.param]
        with service(tiny_model(architecture), "--enforce-eager", *flags, environment=environment) as client:
            assert (client.info().engine, client.info().dtype) == ("vllm", "float32")
            yield Served(client, Reference(tiny_model(architecture)), vectors, examples=10)
