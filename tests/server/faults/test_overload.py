"""Servers with low limits or a cap on their memory, whose models are wide enough for batches to take time and room."""

import asyncio
import itertools
import re
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from grpc_status import rpc_status

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from steerline_server.limits import Limits
from support import tiny
from support.reference import Reference, assert_scores_equal
from support.serving import metric, serve, until

LIMITS = {"prompt_tokens": 1000, "prompts": 40, "choices": 300, "sweep_grid": 5000, "capture_bytes": 100_000}
LIMITS |= {"dump_prompts": 10**6, "vector_bytes": 100_000, "queued_calls": 2}
CHOICES = ["1", "2"]
SEEDS = itertools.count(1)


def ids(count, length, seed=0):
    return np.random.default_rng(seed).integers(2, 300, (count, length)).tolist()


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    tiny.save("llama", folder := tmp_path_factory.mktemp("wide"), intermediate_size=1 << 15, num_hidden_layers=2)
    return folder


@contextmanager
def cap(server, spare):
    process = psutil.Process(server.pid)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + spare, resource.RLIM_INFINITY))
    yield server
    process.rlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


@pytest.fixture(scope="module")
def limited(wide_model, tmp_path_factory):
    limits = [f"--limit={name}={value}" for name, value in LIMITS.items()]
    flags = ["--device", "cpu", "--metrics-port", 0, "--data-dir", tmp_path_factory.mktemp("data"), *limits]
    with serve(wide_model, *flags, stderr=subprocess.DEVNULL) as server, sl.connect(server.address) as client:
        asyncio.run(together(server.address, 8))  # so that its threads have their stacks
        client.capture(["a"])
        with grpc.insecure_channel(server.address) as channel:
            server.client, server.stub = client, SteerlineServiceStub(channel)
            yield server


@pytest.fixture
def capped(limited):
    with cap(limited, 200 << 20):
        yield limited


async def together(address, count):
    async with sl.AsyncClient(address) as client:
        return await asyncio.gather(*(client.score([one], CHOICES) for one in ids(count, 20)))


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as caught:
        reply = call(request)
        list(reply) if isinstance(reply, grpc.Call) else None
    return caught.value


def test_a_request_past_a_limit_is_refused_before_any_compute(capped):
    assert capped.client.info().limits == vars(Limits()) | LIMITS
    stub, one, many = capped.stub, [{"text": "a"}], [f"{number}." for number in range(301)]
    key = stub.PutVectors(iter([pb.PutVectorsRequest(chunk=sl.Vectors({"v": np.ones((2, 64))})._to_bytes())]))
    grid = {"vector_sets": [key.vector_set], "vectors": ["v"], "alphas": range(400_000)}
    endless = (pb.PutVectorsRequest(chunk=bytes(1 << 20)) for _ in range(10_000))
    before = metric(capped, "tokens_computed_total")
    for call, request, message in [
        (stub.Score, pb.ScoreRequest(prompts=one * 500_000, choices=CHOICES), "--limit prompts="),
        (stub.Score, pb.ScoreRequest(prompts=one, choices=many), "--limit choices="),
        (stub.Sweep, pb.SweepRequest(prompts=one, choices=CHOICES, **grid), "--limit sweep_grid="),
        (stub.Capture, pb.CaptureRequest(prompts=[{"text": "~" * 999}], positions="all"), "--limit capture_bytes="),
        (stub.Dump, iter([pb.DumpRequest(header={"name": "a", "rows": 2**62})]), "--limit dump_prompts="),
        (stub.PutVectors, endless, "limit of 100000 bytes"),
    ]:
        error = refusal(call, request)
        assert (error.code(), message in error.details()) == (grpc.StatusCode.RESOURCE_EXHAUSTED, True), error
    for text in ("~" * 1001, "the cat " * 400_000):
        error = refusal(stub.Score, pb.ScoreRequest(prompts=[{"text": text}], choices=many[:300]))
        assert "the limit is 1000" in error.details()
    assert metric(capped, "tokens_computed_total") == before


def test_a_full_queue_refuses_unary_calls_while_streams_wait_and_the_sdk_backs_off(limited, wide_model):
    request = {"prompts": [{"token_ids": ids(1, 200)[0]}], "choices": CHOICES}
    calls = [limited.stub.Score.future(pb.ScoreRequest(**request)) for _ in range(12)]
    streams = [limited.stub.Capture(pb.CaptureRequest(**request)) for _ in range(6)]
    assert {call.code() for call in calls} == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert all(b"SERVER_BUSY" in rpc_status.from_call(c).details[0].value for c in calls if c.exception())
    assert [list(stream)[-1].prompts_done for stream in streams] == [1] * 6

    refused, reference = metric(limited, "requests_total", outcome="RESOURCE_EXHAUSTED"), Reference(wide_model)
    for prompt, table in zip(ids(12, 20), asyncio.run(together(limited.address, 12)), strict=True):
        assert_scores_equal(table.row(0, named=True), reference.logprobs(prompt, CHOICES))
    assert metric(limited, "requests_total", outcome="RESOURCE_EXHAUSTED") > refused


def test_the_sdk_splits_a_job_to_fit_the_servers_limit(limited):
    assert limited.client.score(ids(100, 2), CHOICES)["row"].to_list() == list(range(100))


def test_a_batch_that_does_not_fit_in_memory_is_split_by_prompts_or_by_steers(tmp_path):
    """A token takes 1 MB in one tensor here, and a chunk has hundreds of them. Eight prompts of 20 tokens need
    320 MB and four need 160, so that no size comes near the cap, whatever freed memory the server still holds."""
    tiny.save("gpt2", tmp_path, n_inner=1 << 18, n_embd=8, n_layer=2, activation_function="relu")
    reference, prompts, vectors = Reference(tmp_path), ids(32, 20), sl.Vectors({"v": np.eye(2, 8)})
    with serve(tmp_path, "--device", "cpu") as server, sl.connect(server.address) as client:
        client.score(prompts[:1], CHOICES)  # so that its threads have their stacks
        with cap(server, 200 << 20):
            rows = client.score(prompts, CHOICES).to_dicts()
            swept = client.sweep(prompts[:1], CHOICES, vectors, alphas=range(1, 32), layers=[0])
            with pytest.raises(sl.SteerlineError, match="too little memory for one prompt of 1000 tokens"):
                client.score(ids(1, 1000), CHOICES)
            assert len(client.score(prompts[:1], CHOICES)) == 1
    for at in (0, 15, 31):
        assert_scores_equal(rows[at], reference.logprobs(prompts[at], CHOICES))
    for row in swept.to_dicts()[1::7]:
        steers = [sl.Steer("v", [0], alpha=row["alpha"])]
        assert_scores_equal(row, reference.logprobs(prompts[0], CHOICES, steers, vectors))


def test_running_out_of_memory_gives_freed_memory_back():
    program = """
import contextlib, psutil, torch
from steerline_server.engines.base import OutOfMemory
from steerline_server.engines.torch import allocator, memory
allocator.reuse_freed_memory()
torch.ones(100 << 20, dtype=torch.uint8)
before = psutil.Process().memory_info().rss
with contextlib.suppress(OutOfMemory), memory.memory_errors():
    torch.empty(1 << 50)
print(before - psutil.Process().memory_info().rss)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) > 90 << 20


def steady(server):
    """The tokens computed, once the model has nothing left to do."""
    seen = [-1]

    def unchanged():
        with sl.connect(server.address) as client:
            client.score(ids(30, 100, next(SEEDS)), CHOICES)  # new prompts, which wait behind any bulk work
        seen.append(metric(server, "tokens_computed_total"))
        return abs(seen[-1] - seen[-2] - 3000) < 100

    until(unchanged)
    return seen[-1] - 3000 * (len(seen) - 1)


@pytest.mark.parametrize("ending", ["stops reading", "CANCELLED", "DEADLINE_EXCEEDED"])
def test_a_caller_that_stalls_cancels_or_expires_stops_costing_compute_and_blocks_no_one(server, ending):
    request = pb.CaptureRequest(prompts=[{"token_ids": one} for one in ids(2000, 250)], positions="all")  # 512 MB
    before, ended = metric(server, "tokens_computed_total"), metric(server, "requests_total", outcome=ending)
    resident = psutil.Process(server.pid).memory_info().rss
    # Otherwise the client widens its window by the link's timing, and takes in tens of megabytes that nobody reads.
    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        stream = SteerlineServiceStub(channel).Capture(request, timeout=2 if ending == "DEADLINE_EXCEEDED" else None)
        if ending != "DEADLINE_EXCEEDED":
            next(stream)
        if ending == "CANCELLED":
            stream.cancel()
        if ending != "stops reading":
            until(lambda: metric(server, "requests_total", outcome=ending) > ended)
        assert steady(server) - before < 50_000  # of 500,000
        assert psutil.Process(server.pid).memory_info().rss - resident < 200e6
        assert metric(server, "active_calls") == (ending == "stops reading")


def test_a_loss_keeps_no_memory_for_the_logits_that_it_has_been_through(vectors, tmp_path):
    tiny.save("llama", tmp_path, vocab_size=50_000)
    with serve(tmp_path) as server, sl.connect(server.address) as client:
        resident = psutil.Process(server.pid).memory_info().rss
        client.loss(ids(1, 1000), vectors=[vectors, "a"], layers=[2], alphas=range(1, 9))  # 1.8 GB of logits
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
    assert (int(peak) << 10) - resident < 600e6
