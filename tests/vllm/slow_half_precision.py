"""The gRPC service on vLLM in bfloat16 and in float16, where the stream is in that dtype too."""

import pytest
from running import COMPILED, service

from conformance import Served
from half_precision import HalfPrecisionConformance
from reference import Reference


class TestHalfPrecision(HalfPrecisionConformance):
    @pytest.fixture(scope="class", params=["bfloat16", "float16", "bfloat16-compiled"])
    @staticmethod
    def served(request, tiny_model, vectors, tmp_path_factory):
        dtype, _, compiled = request.param.partition("-")
        flags = [] if compiled else ["--enforce-eager"]
        environment = COMPILED | {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))} if compiled else {}
        with service(tiny_model(), *flags, own=["--dtype", dtype], environment=environment) as client:
            assert (client.info().dtype, client.info().path) == (dtype, compiled or "eager")
            yield Served(client, Reference(tiny_model()), vectors)
