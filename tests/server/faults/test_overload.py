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
    folder = tmp_path_factory.mktemp("wide")
    tiny.save("llama", folder, intermediate_size=1 << 15, num_hidden_layers=2)
    return folder


@contextmanager
def cap(server, spare):
    """Lets the server take only `spare` more bytes of memory, for the length of the block."""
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
            server.client = client
            server.stub = SteerlineServiceStub(channel)
            yield server


@pytest.fixture
def capped(limited):
    with cap(limited, 200 << 20):
        yield limited


async def together(address, count):
    async with sl.AsyncClient(address) as client:
        return await asyncio.gather(*(client.score([prompt], CHOICES) for prompt in ids(count, 20)))


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as caught:
        reply = call(request)
        if isinstance(reply, grpc.Call):  # a stream, which fails only when it is read
            list(reply)
    return caught.value


def test_a_request_past_a_limit_is_refused_before_any_compute(capped):
    assert capped.client.info().limits == vars(Limits()) | LIMITS
    stub = capped.stub
    one_prompt = [{"text": "a"}]
    many_choices = [f"{number}." for number in range(301)]
    vectors = sl.Vectors({"v": np.ones((2, 64))})
    uploaded = stub.PutVectors(iter([pb.PutVectorsRequest(chunk=vectors._to_bytes())]))
    grid = {"vector_sets": [uploaded.vector_set], "vectors": ["v"], "alphas": range(400_000)}
    endless = (pb.PutVectorsRequest(chunk=bytes(1 << 20)) for _ in range(10_000))
    before = metric(capped, "tokens_computed_total")
    for call, request, message in [
        (stub.Score, pb.ScoreRequest(prompts=one_prompt * 500_000, choices=CHOICES), "--limit prompts="),
        (stub.Score, pb.ScoreRequest(prompts=one_prompt, choices=many_choices), "--limit choices="),
        (stub.Sweep, pb.SweepRequest(prompts=one_prompt, choices=CHOICES, **grid), "--limit sweep_grid="),
        (stub.Capture, pb.CaptureRequest(prompts=[{"text": "~" * 999}], positions="all"), "--limit capture_bytes="),
        (stub.Dump, iter([pb.DumpRequest(header={"name": "a", "rows": 2**62})]), "--limit dump_prompts="),
        (stub.PutVectors, endless, "limit of 100000 bytes"),
    ]:
        error = refusal(call, request)
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED, error
        assert message in error.details()
    for text in ("~" * 1001, "the cat " * 400_000):
        error = refusal(stub.Score, pb.ScoreRequest(prompts=[{"text": text}], choices=many_choices[:300]))
        assert "the limit is 1000" in error.details()
    assert metric(capped, "tokens_computed_total") == before


def test_a_full_queue_refuses_unary_calls_while_streams_wait_and_the_sdk_backs_off(limited, wide_model):
    request = {"prompts": [{"token_ids": ids(1, 200)[0]}], "choices": CHOICES}
    calls = [limited.stub.Score.future(pb.ScoreRequest(**request)) for _ in range(12)]
    streams = [limited.stub.Capture(pb.CaptureRequest(**request)) for _ in range(6)]
    assert {call.code() for call in calls} == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert all(b"SERVER_BUSY" in rpc_status.from_call(call).details[0].value for call in calls if call.exception())
    assert [list(stream)[-1].prompts_done for stream in streams] == [1] * 6

    refused = metric(limited, "requests_total", outcome="RESOURCE_EXHAUSTED")
    reference = Reference(wide_model)
    for prompt, table in zip(ids(12, 20), asyncio.run(together(limited.address, 12)), strict=True):
        assert_scores_equal(table.row(0, named=True), reference.logprobs(prompt, CHOICES))
    assert metric(limited, "requests_total", outcome="RESOURCE_EXHAUSTED") > refused


def test_the_sdk_splits_a_job_to_fit_the_servers_limit(limited):
    assert limited.client.score(ids(100, 2), CHOICES)["row"].to_list() == list(range(100))


def test_a_batch_that_does_not_fit_in_memory_is_split_by_prompts_or_by_steers(tmp_path):
    """A token takes 1 MB in one tensor here, and a chunk has hundreds of them. Eight prompts of 20 tokens need
    320 MB and four need 160, so that no size comes near the cap, whatever freed memory the server still holds."""
    tiny.save("gpt2", tmp_path, n_inner=1 << 18, n_embd=8, n_layer=2, activation_function="relu")
    reference = Reference(tmp_path)
    prompts = ids(32, 20)
    vectors = sl.Vectors({"v": np.eye(2, 8)})
    with serve(tmp_path, "--device", "cpu") as server, sl.connect(server.address) as client:
        client.score(prompts[:1], CHOICES)  # so that its threads have their stacks
        with cap(server, 200 << 20):
            rows = client.score(prompts, CHOICES).to_dicts()
            swept = client.sweep(prompts[:1], CHOICES, vectors, alphas=range(1, 32), layers=[0])
            with pytest.raises(sl.SteerlineError, match="too little memory for one prompt of 1000 tokens"):
                client.score(ids(1, 1000), CHOICES)
            assert len(client.score(prompts[:1], CHOICES)) == 1
    for index in (0, 15, 31):
        assert_scores_equal(rows[index], reference.logprobs(prompts[index], CHOICES))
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


def computed_when_idle(server):
    """Returns the tokens that the server has computed for others, once it has nothing left to do for them."""
    probe_tokens = 30 * 100
    seen = [-1]

    def unchanged():
        with sl.connect(server.address) as client:
            client.score(ids(30, 100, next(SEEDS)), CHOICES)  # new prompts, which wait behind any bulk work
        seen.append(metric(server, "tokens_computed_total"))
        return abs(seen[-1] - seen[-2] - probe_tokens) < 100

    until(unchanged)
    return seen[-1] - probe_tokens * (len(seen) - 1)


@pytest.mark.parametrize("ending", ["stops reading", "CANCELLED", "DEADLINE_EXCEEDED"])
def test_a_caller_that_stalls_cancels_or_expires_stops_costing_compute_and_blocks_no_one(server, ending):
    request = pb.CaptureRequest(prompts=[{"token_ids": prompt} for prompt in ids(2000, 250)], positions="all")  # 512 MB
    before = metric(server, "tokens_computed_total")
    ended = metric(server, "requests_total", outcome=ending)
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
        assert computed_when_idle(server) - before < 50_000  # of 500,000
        assert psutil.Process(server.pid).memory_info().rss - resident < 200e6
        assert metric(server, "active_calls") == (1 if ending == "stops reading" else 0)


def test_a_loss_keeps_no_memory_for_the_logits_that_it_has_been_through(vectors, tmp_path):
    tiny.save("llama", tmp_path, vocab_size=50_000)
    with serve(tmp_path) as server, sl.connect(server.address) as client:
        resident = psutil.Process(server.pid).memory_info().rss
        client.loss(ids(1, 1000), vectors=[vectors, "a"], layers=[2], alphas=range(1, 9))  # 1.8 GB of logits
        status = Path(f"/proc/{server.pid}/status").read_text()
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", status).group(1))
    assert 1024 * peak_kib - resident < 600e6
