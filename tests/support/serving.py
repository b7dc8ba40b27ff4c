"""Real server processes."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

COMMAND = str(Path(sys.executable).with_name("steerline"))


@contextmanager
def serve(model, *flags, port=0, command=(COMMAND,), wait=True, **options):
    """Runs `steerline serve`. Yields the process with its `address` and, if it has them, `metrics` and `url`."""
    arguments = [*command, "serve", str(model), "--port", str(port), *map(str, flags)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            if wait:
                wait_until_serving(process)
            yield process
        finally:
            process.terminate()


def wait_until_serving(process):
    """Reads what a server prints as it starts, and notes each address that it names on the process."""
    for line in process.stdout:
        if line.startswith("Metrics"):
            process.metrics = line.split()[-1]
        if line.startswith("OpenAI"):
            process.url = line.split()[-1]
        if line.startswith("Serving"):
            process.address = line.split()[-1]
            return
    raise AssertionError("the server did not start")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


def health(address):
    """Returns SERVING, NOT_SERVING, or None where nothing answers."""
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=20)
        except grpc.RpcError:
            return None
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def metric(server, name, **labels):
    """Returns the sum of the samples of `steerline_<name>` that have these labels."""
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxies.open(server.metrics) as page:
        families = text_string_to_metric_families(page.read().decode())
    total = 0
    for family in families:
        for sample in family.samples:
            if sample.name == f"steerline_{name}" and labels.items() <= sample.labels.items():
                total += sample.value
    return total


def until(condition, seconds=120):
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
