"""The vLLM engine against the reference, on more architectures and the second runner."""

import pytest
from running import V2, service
from suite import Suite

from conformance.scores import Served
from support.reference import Reference

SETUPS = {
    "gemma3": ("gemma3", ["--num-gpu-blocks-override=60"], None),
    "llama-v2": ("llama", [], V2),
    # In 0.35, vLLM has only the second runner, and runs Llama and Qwen2 on transformers' code.
    "qwen2-transformers-v2": ("qwen2", ["--model-impl=transformers"], V2),
}


class TestEager(Suite):
    @pytest.fixture(scope="class", params=SETUPS)
    @staticmethod
    def served(request, tiny_model, vectors):
        architecture, flags, environment = SETUPS[request.param]
        with service(tiny_model(architecture), "--enforce-eager", *flags, environment=environment) as client:
            assert (client.info().engine, client.info().dtype) == ("vllm", "float32")
            yield Served(client, Reference(tiny_model(architecture)), vectors, examples=10)
