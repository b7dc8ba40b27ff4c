"""Bulk jobs under SIGKILL."""

import random
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import polars as pl

import steerline as sl
from steerline_data.store.manifest import SHARD_ROWS
from support.interrupting import shard_times
from support.reference import assert_states_equal
from support.serving import COMMAND, free_port, serve, until

_MEASURED = {"activation", "probs", "logprobs", "mass", "expected", "kl"}  # the columns that rounding may change


def job(kind, folder, shards):
    """Writes the input of a dump or a sweep of that many shards. Returns its arguments, less the model and output."""
    prompts = folder / "prompts.txt"
    numbers = range(SHARD_ROWS * shards)
    prompts.write_text("".join(f"{number} cats sat on {number**2} mats\n" for number in numbers))
    if kind != "sweep":
        return ["dump", prompts, "--positions", "-4:"]
    vectors = folder / "v.safetensors"
    sl.Vectors({"v": np.random.default_rng(0).normal(size=(4, 64))}).save(vectors)
    return ["sweep", prompts, "--choices", "1,2", "--vectors", vectors, "--alphas=-1,1", "--positions", "last"]


def assert_same_rows(folder, expected_folder):
    """Compares two results. It reads their shards without our help, so that a stray or doubled file would show."""
    rows = pl.read_parquet(folder / "*.parquet")
    expected = pl.read_parquet(expected_folder / "*.parquet")
    assert rows.drop(_MEASURED, strict=False).equals(expected.drop(_MEASURED, strict=False))
    if "activation" in rows.columns:
        assert_states_equal(rows["activation"].to_numpy(), expected["activation"].to_numpy())
    else:
        np.testing.assert_allclose(rows["probs"].to_list(), expected["probs"].to_list(), atol=1e-3, rtol=0)
    assert sl.load(folder).manifest == sl.load(expected_folder).manifest
    assert sl.load(folder).manifest.complete
    assert not list(folder.glob(".*partial"))


def survive(model, folder, kind, victims):
    """Kills the client or the server, as `victims` lists them, each at a random moment of a job that then goes on."""
    rng = random.Random(len(victims))
    port = free_port()
    out = folder / "out"
    shard_count = 4 * len(victims) + 2
    command = [COMMAND, *map(str, job(kind, folder, shard_count)), "--server", f"127.0.0.1:{port}"]
    target = ["--server-out", "out"] if kind == "server dump" else ["--out", str(out)]
    with ExitStack() as stack:

        def start_server():
            return stack.enter_context(serve(model, "--data-dir", folder, port=port, stderr=subprocess.DEVNULL))

        def start_client():
            client = stack.enter_context(subprocess.Popen([*command, *target]))
            stack.callback(client.kill)
            return client

        server = start_server()
        client = start_client()
        finished = {}
        for victim in victims:
            # The time from one shard to the next says how long one takes. The kill comes anywhere in a third.
            _wait_for_more_shards(out, len(finished), client)
            began = time.monotonic()
            _wait_for_more_shards(out, len(shard_times(out)), client)
            time.sleep(rng.uniform(0, time.monotonic() - began))

            killed = client if victim == "client" else server
            killed.kill()
            killed.wait()
            assert finished.items() <= shard_times(out).items()  # no finished shard was written again
            finished = shard_times(out)
            assert len(finished) < shard_count
            if victim == "client":
                client = start_client()
            else:
                server = start_server()  # the client rides this out
        assert client.wait(300) == 0
        assert finished.items() <= shard_times(out).items()
        subprocess.run([*command, "--out", folder / "calm"], check=True)
    assert_same_rows(out, folder / "calm")


def _wait_for_more_shards(folder, count, client):
    """Waits until the folder has more than `count` shards, or the client has ended."""
    until(lambda: len(shard_times(folder)) > count or client.poll() is not None)
