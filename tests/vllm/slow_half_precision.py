"""The gRPC service on vLLM in bfloat16 and in float16, where the stream is in that dtype too."""

import numpy as np
import pytest
import torch
import transformers
from running import AS_IN_GRAPHS, COMPILED, service

import steerline as sl
from conformance.half_precision import HalfPrecisionConformance
from conformance.scores import Served
from support.reference import Reference


class TestHalfPrecision(HalfPrecisionConformance):
    @pytest.fixture(
        scope="class", params=["bfloat16", "float16", "bfloat16-compiled", "bfloat16-compiled-as-in-graphs"]
    )
    @staticmethod
    def served(request, tiny_model, vectors, tmp_path_factory):
        dtype, *mode = request.param.split("-")
        compiled = "compiled" in mode
        if compiled:
            flags = ["--no-enforce-eager"]
            environment = COMPILED | {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
        else:
            flags = ["--enforce-eager"]
            environment = {}
        if "graphs" in mode:
            flags.append(AS_IN_GRAPHS)
        with service(tiny_model(), *flags, server_flags=["--dtype", dtype], environment=environment) as client:
            assert (client.info().dtype, client.info().path) == (dtype, "compiled" if compiled else "eager")
            yield Served(client, Reference(tiny_model()), vectors)


@pytest.mark.filterwarnings("ignore::steerline.LowMassWarning")
def test_noise_covers_the_error_of_a_sweep_and_of_a_loss(tiny_model, vectors, tmp_path):
    """The weights are in bfloat16, so that both dtypes run the same model."""
    transformers.AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.bfloat16).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(tmp_path)
    texts = np.random.default_rng(0).integers(2, 300, (8, 10)).tolist()
    grid = {"vectors": vectors, "alphas": [-0.03, -0.003, 0.003, 0.03], "scale": "relative"}

    def summaries(dtype):
        with service(tmp_path, "--enforce-eager", server_flags=["--dtype", dtype]) as client:
            return sl.summary(client.sweep(texts, ["1", "2"], **grid)), sl.summary(client.loss(texts, **grid))

    for half, exact in zip(summaries("bfloat16"), summaries("float32"), strict=True):
        shares = ((half["effect"] - exact["effect"]).abs() / half["noise"])[1:]
        assert (shares <= 1).mean() >= 0.85
        assert shares.quantile(0.9) > 0.1
