"""A server from its start to its end, and what its callers see of that."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from support.serving import free_port, health, serve, until, wait_until_serving


def port_of(server):
    _, port = server.address.split(":")
    return port


def test_health_follows_loading_and_draining_and_sigterm_finishes_accepted_work_within_the_grace(tiny_model):
    port = free_port()
    address = f"127.0.0.1:{port}"
    prompts = [{"token_ids": ids} for ids in np.random.default_rng(0).integers(2, 300, (160, 250)).tolist()]
    request = pb.CaptureRequest(prompts=prompts, positions="all")  # more than the buffers between us hold
    with serve(tiny_model(), "--grace-seconds", 15, port=port, wait=False) as server:
        assert until(lambda: health(address)) == "NOT_SERVING"
        wait_until_serving(server)
        assert health(address) == "SERVING"
        with grpc.insecure_channel(address) as channel, sl.connect(address, retry_seconds=0.5) as client:
            stub = SteerlineServiceStub(channel)
            read = stub.Capture(request)
            stalled = stub.Capture(request)
            next(read)
            next(stalled)
            client.info()
            server.terminate()
            until(lambda: health(address) == "NOT_SERVING")
            with pytest.raises(sl.SteerlineError, match=r"went away, and did not return in 0\.5 s"):
                client.info()
            assert [reply.prompts_done for reply in read][-1] == 160
            assert server.wait(60) == 0
            with pytest.raises(grpc.RpcError):
                list(stalled)


def blocks_no_signal(thread_id):
    return "SigBlk:\t0000000000000000" in Path(f"/proc/{thread_id}/status").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes a thread's id for a process's")
def test_an_idle_server_stops_whichever_of_its_threads_gets_the_signal(tiny_model):
    with serve(tiny_model()) as server:
        process = psutil.Process(server.pid)
        until(lambda: process.cpu_percent(interval=0.2) == 0)
        others = [thread.id for thread in process.threads() if thread.id != server.pid]
        os.kill(next(filter(blocks_no_signal, others)), signal.SIGTERM)
        assert server.wait(30) == 0


def test_a_failed_batch_leaves_the_server_up_and_a_dead_engine_ends_it(tiny_model):
    command = [sys.executable, str(Path(__file__).with_name("breakable.py"))]
    with serve(tiny_model(), command=command, stderr=subprocess.PIPE) as server:
        with sl.connect(server.address, retry_seconds=0) as client:
            with pytest.raises(sl.SteerlineError, match="the server failed: RuntimeError"):
                client.score([[300, 300]], ["1"])  # breakable.py's FLUKE
            assert len(client.score(["a"], ["1"])) == 1
            assert health(server.address) == "SERVING"
            with pytest.raises(sl.SteerlineError, match="went away"):
                client.score([[301, 301]], ["1"])  # and its POISON
        assert health(server.address) != "SERVING"
        assert server.wait(60) == 1
        log = server.stderr.read()
    assert "Error: the engine can run nothing more, after RuntimeError" in log
    assert '"outcome": "INTERNAL"' in log
    assert "secret" not in log


def test_a_call_that_is_meant_for_another_model_is_refused(client, stub):
    assert stub.Info(pb.InfoRequest(), metadata=[("steerline-fingerprint", client.info().fingerprint)]).layers == 4
    with pytest.raises(grpc.RpcError, match="changed during the job"):
        stub.Score(pb.ScoreRequest(prompts=[{"text": "a"}], choices=["1"]), metadata=[("steerline-fingerprint", "0")])


def test_a_job_does_not_go_on_with_a_server_that_came_back_with_another_model(tiny_model, tmp_path):
    with serve(tiny_model()) as first, ExitStack() as stack, sl.connect(first.address) as client:

        def swap(done, total):
            if done > 256 and first.poll() is None:
                first.kill()
                first.wait()
                stack.enter_context(serve(tiny_model("qwen3"), port=port_of(first)))

        with pytest.raises(sl.SteerlineError, match="changed during the job"):
            client.dump([f"the cat sat {number} times" for number in range(900)], tmp_path, progress=swap)
    assert 1 <= len(list(tmp_path.glob("part-*.parquet"))) < 4


def test_a_server_that_cannot_start_says_why(steerline, server, tiny_model, tmp_path):
    for file in tiny_model().glob("tokenizer*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = json.loads((tiny_model() / "config.json").read_text()) | {"intermediate_size": 10**11}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for flags, message in [
        (["--port", port_of(server)], "the port is taken"),
        (["--limit", "prompt=5"], "there is no limit 'prompt'; they are prompt_tokens"),
        (["--port", 0], "too little memory"),
    ]:
        failed = steerline("serve", tmp_path, *flags)
        assert failed.returncode == 1, failed
        assert message in failed.stderr
        assert "Traceback" not in failed.stderr
