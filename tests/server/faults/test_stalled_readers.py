"""One budget of bytes holds for all results in flight, however their readers behave."""

import resource
import subprocess
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest

import steerline as sl
from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from support import tiny
from support.reference import Reference, assert_scores_equal, assert_states_equal
from support.serving import metric, serve, until

BUDGET = 64 << 20
STREAMS = 102
WIDTH, LAYERS = 1024, 16  # a token's states take 64 KiB
PROMPTS = np.random.default_rng(0).integers(2, 300, (8, 60)).tolist()  # 31 MB


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    tiny.save("llama", folder, hidden_size=WIDTH, num_hidden_layers=LAYERS)
    flags = [f"--limit=result_bytes={BUDGET}", f"--limit=streams={STREAMS}", "--prefix-cache-bytes=0"]
    with (
        serve(folder, *flags, "--metrics-port", 0, stderr=subprocess.DEVNULL) as server,
        sl.connect(server.address) as server.client,
    ):
        server.client.capture(PROMPTS, positions="all")  # so that its threads have their stacks
        server.reference = Reference(folder)
        process = psutil.Process(server.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + (400 << 20), resource.RLIM_INFINITY))
        yield server


def stalled(server, stack):
    """Starts a capture on a connection of its own, and returns its stream, which takes in only what is read."""
    # Otherwise the client widens its window by the link's timing, and takes in what nobody reads.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    channel = stack.enter_context(grpc.insecure_channel(server.address, options))
    request = pb.CaptureRequest(prompts=[{"token_ids": ids} for ids in PROMPTS], positions="all")
    return SteerlineServiceStub(channel).Capture(request)


def test_a_hundred_stalled_readers_stay_within_the_budget_and_hold_no_one_up(server):
    """Together they have asked for 3 GB."""
    resident = psutil.Process(server.pid).memory_info().rss
    with ExitStack() as stack:
        streams = [stalled(server, stack) for _ in range(100)]
        first_replies = [next(stream) for stream in streams]
        assert 0 < metric(server, "result_bytes") <= BUDGET
        assert psutil.Process(server.pid).memory_info().rss - resident < BUDGET + (64 << 20)

        [row] = server.client.score(PROMPTS[:1], ["1", "2"]).to_dicts()
        assert_scores_equal(row, server.reference.logprobs(PROMPTS[0], ["1", "2"]))
        expected = np.concatenate([server.reference.states(ids).swapaxes(0, 1) for ids in PROMPTS])
        assert_states_equal(server.client.capture(PROMPTS, positions="all").to_numpy(), expected)

        # The first has had its results dropped meanwhile, and still gets each row once.
        tables = [wire.table_from_wire(reply.arrow) for reply in (first_replies[0], *streams[0]) if reply.arrow]
        states = np.concatenate([table["activation"].combine_chunks().flatten() for table in tables])
        assert_states_equal(states.reshape(expected.shape), expected)

        more = [stalled(server, stack) for _ in range(STREAMS - 99)]  # the other 99 are still open
        until(lambda: metric(server, "active_calls") == STREAMS)
        with pytest.raises(grpc.RpcError, match="its limit of streams"):
            next(stalled(server, stack))
        assert all(map(next, more))
    until(lambda: metric(server, "active_calls") == metric(server, "result_bytes") == 0)


def test_one_prompt_with_more_states_than_the_budget_comes_whole(server):
    ids = np.random.default_rng(1).integers(2, 300, 1024).tolist()  # 67 MB
    states = server.client.capture([ids], positions="all").to_numpy()
    assert_states_equal(states, server.reference.states(ids).swapaxes(0, 1))
