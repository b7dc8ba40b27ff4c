"""The vLLM engine against the reference, through a real server."""

import pytest
from running import service
from suite import Suite

from conformance.scores import Served
from support.reference import Reference


class TestEager(Suite):
    @pytest.fixture(scope="class")
    @staticmethod
    def served(tiny_model, vectors):
        with service(tiny_model(), "--enforce-eager") as client:
            assert (client.info().engine, client.info().dtype) == ("vllm", "float32")
            yield Served(client, Reference(tiny_model()), vectors, examples=10)
