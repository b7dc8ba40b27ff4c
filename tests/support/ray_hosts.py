"""A Ray cluster whose head and nodes are hosts of `hosts.py`, and the command as it is run on the head."""

import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from support.ray_settings import HEAD_FLAGS, NODE_FLAGS, RAY, ray_environment
from support.serving import COMMAND, until

_PORT = 6379  # the head's network is its own, so this is free
_RAYLET = str(Path(find_spec("ray").origin).parent / "core/src/ray/raylet/raylet")
_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    # The head gives up a node that has been silent for about 20 s, in place of a minute.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "6",
    # A node that is cut off lives on until its link is back, in place of a minute.
    "RAY_gcs_rpc_server_reconnect_timeout_s": "900",
}
# The setting that keeps Ray from probing outside for its own address also makes `ray start` refuse to join a cluster.
# This is that command, with the setting lifted for that one check.
_JOIN = """
from types import SimpleNamespace
from ray.scripts import scripts
scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


class Cluster:
    """A head that has no CPU to give, and nodes with room for one worker each."""

    def __init__(self, hosts, home):
        self.head, *self.nodes = hosts
        self.address = f"{self.head.address}:{_PORT}"
        self._home = Path(home)
        self._environment = ray_environment(home) | _SETTINGS
        self._start_ray(self.head, [RAY, "start", *HEAD_FLAGS, f"--port={_PORT}", "--num-cpus=0"])

    def join(self, node):
        """Starts Ray on a node, unless it runs there."""
        if not runs_ray(node):
            node.kill_all()
            flags = [*NODE_FLAGS, f"--address={self.address}", "--num-cpus=1"]
            self._start_ray(node, [sys.executable, "-c", _JOIN, "start", *flags])

    def _start_ray(self, host, command):
        log = self._home / f"{host.address}.log"
        with log.open("w") as output:
            command = [*command, "--block", f"--node-ip-address={host.address}"]
            ray = host.start(command, env=self._environment | {"PYTHONUNBUFFERED": "1"}, stdout=output, stderr=output)
        until(lambda: "runtime started" in log.read_text() or ray.poll() is not None)
        assert ray.poll() is None, log.read_text()

    def missed_health_checks(self):
        """Returns how often the head has asked a node how it is, and had no answer."""
        return (self._home / "ray/session_latest/logs/gcs_server.out").read_text().count("Health check failed")

    @contextmanager
    def job(self, arguments, model, out):
        """Runs the command on the head, and gives its `Job`."""
        log = self._home / "command.log"
        command = [COMMAND, *arguments, "--model", model, "--out", out, "--ray", self.address]
        with log.open("w") as output:
            process = self.head.start(command, env=self._environment, stdout=subprocess.DEVNULL, stderr=output)
        try:
            yield Job(process, out, log)
        finally:
            for running in self.head.processes(COMMAND):
                running.kill()
            print(log.read_text())  # which pytest shows if the test fails


class Job:
    def __init__(self, process, out, log):
        self.out = out
        self._process = process
        self._log = log

    def said(self):
        return self._log.read_text()

    def shards(self):
        return sorted(self.out.glob("part-*.parquet"))

    def status(self):
        return self._process.wait(240)

    def until(self, condition):
        """Waits for a true value, which must come while the job is under way, and returns it."""
        value = until(lambda: condition() or self._process.poll() is not None, 240)
        assert self._process.poll() is None, "the job has ended"
        return value


def runs_ray(node):
    return bool(node.processes(_RAYLET))


def engines(node):
    """Returns the processes in which the node's workers serve their models."""
    return node.processes("steerline_server")


def busy_workers(node):
    """Returns the node's workers that are in a call, which Ray shows in a process's title."""
    return node.processes("ray::Worker.call")


def idle_workers(node):
    return node.processes("ray::Worker")
