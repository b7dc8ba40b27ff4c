"""One job on several servers."""

import subprocess

import pytest

import steerline as sl
from support.crashes import assert_same_rows, job
from support.serving import COMMAND, metric, serve, until


def is_in_mid_sweep(server):
    has_answered = metric(server, "requests_total", method="Sweep", outcome="OK") > 0
    return has_answered and metric(server, "active_calls") > 0


def test_replicas_share_a_job_and_each_row_is_there_once_when_one_dies(server, steerline, tiny_model, tmp_path):
    arguments = job("sweep", tmp_path, 16)
    out = tmp_path / "out"
    flags = ["--vectors", server.data_dir.with_name("held.safetensors"), "--metrics-port", 0]
    with serve(tiny_model(), *flags, stderr=subprocess.DEVNULL) as other:
        servers = ["--server", other.address, "--server", server.address]
        command = [COMMAND, *map(str, arguments), *servers, "--out", out]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as running:
            until(lambda: is_in_mid_sweep(other))
            other.kill()
            assert len(list(out.glob("part-*"))) < 16
            assert f"Going on without {other.address}" in running.stderr.read()
        assert running.returncode == 0
    assert steerline(*arguments, *servers, "--out", tmp_path / "calm").returncode == 0  # one is dead from the start
    assert_same_rows(out, tmp_path / "calm")


def test_servers_whose_numbers_differ_are_refused_as_replicas(server, tiny_model, tmp_path):
    with serve(tiny_model(), stderr=subprocess.DEVNULL) as bare, sl.connect([server.address, bare.address]) as client:
        with pytest.raises(sl.SteerlineError, match="not replicas of one another: their vectors_hash"):
            client.dump(["a cat"], tmp_path / "out")
        assert not (tmp_path / "out").exists()


def test_a_dump_on_the_servers_disk_takes_one_server(server, closed_port):
    with sl.connect([server.address, f"127.0.0.1:{closed_port}"]) as client:
        assert len(client.score(["a cat"], ["1", "2"])) == 1
        with pytest.raises(sl.SteerlineError, match="takes one server"):
            client.dump_on_server(["a cat"], "replicated")
