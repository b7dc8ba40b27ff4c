"""`--ray` on a real Ray instance with two workers."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from huggingface_hub.constants import HF_HOME

from crashes import assert_same_rows, job
from serving import COMMAND, free_port, until


@pytest.fixture(scope="module")
def cluster():
    """Without these settings Ray probes outside addresses. Read its source again before raising its version."""
    with tempfile.TemporaryDirectory() as home:  # short, as it will hold Unix sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "HF_HOME": HF_HOME,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
        }
        port = free_port()
        flags = ["--node-ip-address=127.0.0.1", f"--port={port}", "--include-dashboard=false", "--num-cpus=2"]
        flags += ["--num-gpus=0", '--resources={"TPU": 0}', "--object-store-memory=200000000"]
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", *flags]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("runtime started" in line for line in head.stdout)
                head.address, head.environment = f"127.0.0.1:{port}", environment
                yield head
            finally:
                head.terminate()


def start(cluster, arguments, model, out):
    command = [COMMAND, *map(str, arguments), "--model", model, "--out", out, "--ray", cluster.address]
    return subprocess.Popen([*command, "--ray-workers", "2"], env=cluster.environment)


def engines(cluster):
    family = psutil.Process(cluster.pid).children(recursive=True)
    return [one for one in family if one.status() != psutil.STATUS_ZOMBIE and "steerline_server" in one.cmdline()]


def test_a_dump_outlives_a_killed_worker_and_equals_one_machines(cluster, steerline, tiny_model, tmp_path):
    arguments, out = job("dump", tmp_path, 24), tmp_path / "out"
    with start(cluster, arguments, tiny_model(), out) as command:
        until(lambda: (list(out.glob("*.parquet")) and len(engines(cluster)) == 2) or command.poll() is not None, 300)
        engines(cluster)[0].parent().kill()
        assert len(list(out.glob("*.parquet"))) < 24
        assert command.wait(300) == 0
    assert steerline(*arguments, "--model", tiny_model(), "--out", tmp_path / "calm").returncode == 0
    assert_same_rows(out, tmp_path / "calm")
    until(lambda: not engines(cluster))


def test_a_sweep_resumes_what_one_machine_began(cluster, steerline, tiny_model, tmp_path):
    arguments, out = job("sweep", tmp_path, 3), tmp_path / "out"
    assert steerline(*arguments, "--model", tiny_model(), "--out", tmp_path / "calm").returncode == 0
    first, *later = sorted(shutil.copytree(tmp_path / "calm", out).glob("*.parquet"))
    for shard in later:
        shard.unlink()
    written = first.stat().st_mtime_ns
    with start(cluster, arguments, tiny_model(), out) as command:
        assert command.wait(300) == 0
    assert first.stat().st_mtime_ns == written
    assert_same_rows(out, tmp_path / "calm")
