"""Bulk jobs under SIGKILL."""

import random
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import polars as pl

import steerline as sl
from support.reference import assert_states_equal
from support.serving import COMMAND, free_port, serve, until

_MEASURED = {"activation", "probs", "logprobs", "mass", "expected", "kl"}


def job(kind, folder, shards):
    """The arguments of a dump or a sweep of that many shards, less the model and the output."""
    count = 256 * shards
    (folder / "prompts.txt").write_text("".join(f"{number} cats sat on {number**2} mats\n" for number in range(count)))
    if kind != "sweep":
        return ["dump", folder / "prompts.txt", "--positions", "-4:"]
    sl.Vectors({"v": np.random.default_rng(0).normal(size=(4, 64))}).save(folder / "v.safetensors")
    flags = ["--vectors", folder / "v.safetensors", "--alphas=-1,1", "--positions", "last"]
    return ["sweep", folder / "prompts.txt", "--choices", "1,2", *flags]


def assert_same_rows(found, expected):
    """Read without our help, so that a stray or doubled file would show."""
    ours, theirs = (pl.read_parquet(folder / "*.parquet") for folder in (found, expected))
    assert ours.drop(_MEASURED, strict=False).equals(theirs.drop(_MEASURED, strict=False))
    if "activation" in ours.columns:
        assert_states_equal(ours["activation"].to_numpy(), theirs["activation"].to_numpy())
    else:
        np.testing.assert_allclose(ours["probs"].to_list(), theirs["probs"].to_list(), atol=1e-3, rtol=0)
    assert sl.load(found).manifest == sl.load(expected).manifest
    assert sl.load(found).manifest.complete
    assert not list(found.glob(".*partial"))


def survive(model, folder, kind, victims):
    """Kills the client or the server, as `victims` lists them, each at a random moment of a job that then goes on."""
    rng, port, out = random.Random(len(victims)), free_port(), folder / "out"
    command = [COMMAND, *map(str, job(kind, folder, 4 * len(victims) + 2)), "--server", f"127.0.0.1:{port}"]
    target = ["--server-out", "out"] if kind == "server dump" else ["--out", str(out)]
    with ExitStack() as stack:

        def start_server():
            return stack.enter_context(serve(model, "--data-dir", folder, port=port, stderr=subprocess.DEVNULL))

        def start_client():
            client = stack.enter_context(subprocess.Popen([*command, *target]))
            stack.callback(client.kill)
            return client

        def shards():
            return {path: path.stat().st_mtime_ns for path in out.glob("part-*.parquet")}

        server, client, finished = start_server(), start_client(), {}
        for victim in victims:
            until(lambda: len(shards()) > len(finished) or client.poll() is not None)  # noqa: B023
            began = time.monotonic()
            until(lambda count=len(shards()): len(shards()) > count or client.poll() is not None)  # noqa: B008, B023
            time.sleep(rng.uniform(0, time.monotonic() - began))  # anywhere in a shard's making
            killed = client if victim == "client" else server
            killed.kill()
            killed.wait()
            assert finished.items() <= shards().items()
            finished = shards()
            assert len(finished) < 4 * len(victims) + 2
            if victim == "client":
                client = start_client()
            else:
                server = start_server()  # the client rides this out
        assert client.wait(300) == 0
        assert finished.items() <= shards().items()
        subprocess.run([*command, "--out", folder / "calm"], check=True)
    assert_same_rows(out, folder / "calm")
