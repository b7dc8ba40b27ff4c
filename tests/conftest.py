"""The fixtures that every folder of tests shares. Those that need torch import it only when they are used."""

import functools
import os
import socket
import subprocess

import grpc
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import steerline as sl
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from support.serving import COMMAND, serve

# A test and its server take turns on few cores, and a spinning thread of one would slow the other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
pytest.register_assert_rewrite("conformance", "support.reference", "support.crashes", "support.pieces")
os.environ.pop("STEERLINE_TOKEN", None)
# The models that tests load themselves download no code, through transformers or through bitsandbytes.
os.environ["USE_HUB_KERNELS"] = "0"
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(architecture)` is the folder of a random model with 4 layers."""
    from support import tiny

    @functools.cache
    def make(architecture="llama"):
        folder = tmp_path_factory.mktemp(architecture)
        tiny.save(architecture, folder)
        return folder

    return make


@pytest.fixture(scope="session")
def steerline():
    """`steerline(*args)` runs the real command, and returns the finished process."""

    def run(*args):
        return subprocess.run([COMMAND, *map(str, args)], capture_output=True, text=True, timeout=240)

    return run


@pytest.fixture(scope="session")
def vectors():
    """Two random vectors, `a` and the shorter `b`, for every layer of a tiny model."""
    rng = np.random.default_rng(0)
    return sl.Vectors({"a": rng.normal(size=(4, 64)), "b": rng.normal(size=(4, 64)) / 4})


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    """`steerline serve` on the tiny Llama, with a --data-dir, metrics, a log and `held` at layers 1 and 2."""
    folder = tmp_path_factory.mktemp("server")
    sl.Vectors({"held": {1: np.arange(64), 2: np.ones(64)}}).save(folder / "held.safetensors")
    flags = ["--vectors", folder / "held.safetensors", "--data-dir", folder / "data", "--metrics-port", 0]
    with (folder / "log").open("w") as log, serve(tiny_model(), *flags, stderr=log) as process:
        process.data_dir = folder / "data"
        process.log = folder / "log"
        yield process


@pytest.fixture(scope="session")
def client(server):
    with sl.connect(server.address) as connected:
        yield connected


@pytest.fixture(scope="session")
def stub(server):
    """What a caller without our SDK has, with gRPC's default options."""
    with grpc.insecure_channel(server.address) as channel:
        yield SteerlineServiceStub(channel)


@pytest.fixture(scope="session")
def reference(tiny_model):
    from support.reference import Reference

    return Reference(tiny_model())


@pytest.fixture
def closed_port():
    """A port of ours on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
