"""How long `steerline serve --engine vllm` takes to answer, beside `vllm serve`, and how fast each then generates.

It needs the environment of make test-vllm. Each server has vLLM's default flags but for those named, is started with
empty caches and then again, and is asked over HTTP.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from vllm_environment import LOOPBACK, for_the_command

BIN = Path(sys.executable).parent
PROMPT_TOKENS = 32
NEW_TOKENS = 32
MANY = 64  # requests at once
_POLL_SECONDS = 0.2


def commands(model: str, port: int) -> dict[str, list[str]]:
    plain = [f"{BIN}/vllm", "serve", model, "--dtype=float32", "--host=127.0.0.1", f"--port={port}"]
    ours = [f"{BIN}/steerline", "serve", model, "--engine=vllm", "--port=0", f"--http-port={port}"]
    return {
        "ours": ours,
        "vllm-eager": [*plain, "--enforce-eager"],
        "ours-compiled": [*ours, "--", "--no-enforce-eager"],
        "vllm": plain,
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def complete(model: str, port: int, prompt: list[int], tokens: int) -> None:
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 1}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        assert json.load(reply)["usage"]["completion_tokens"] == tokens


def wait_for_an_answer(server: subprocess.Popen, model: str, port: int) -> None:
    while server.poll() is None:
        try:
            complete(model, port, [100, 200], tokens=2)
        except (urllib.error.URLError, ConnectionError):
            time.sleep(_POLL_SECONDS)
        else:
            return
    raise RuntimeError(f"{server.args} has ended with status {server.returncode}; --log shows why")


def tokens_a_second(model: str, port: int, requests: int, rounds: int) -> float:
    """Returns the median of the rounds, each of which has prompts that no cache holds."""
    rates = []
    for turn in range(rounds):
        prompts = np.random.default_rng([requests, turn]).integers(100, 30000, (requests, PROMPT_TOKENS)).tolist()
        began = time.perf_counter()
        with ThreadPoolExecutor(requests) as pool:
            list(pool.map(lambda prompt: complete(model, port, prompt, NEW_TOKENS), prompts))
        rates.append(requests * NEW_TOKENS / (time.perf_counter() - began))
    return float(np.median(rates))


def measure(name: str, args: argparse.Namespace) -> str:
    """Returns a line of the table."""
    seconds = []
    with tempfile.TemporaryDirectory() as caches:
        environment = (
            os.environ | LOOPBACK | {"VLLM_CACHE_ROOT": caches, "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor"}
        )
        environment |= for_the_command(Path(caches))
        log = None if args.log else subprocess.DEVNULL
        for start in range(args.starts):
            port = free_port()
            began = time.perf_counter()
            with subprocess.Popen(commands(args.model, port)[name], env=environment, stdout=log, stderr=log) as server:
                try:
                    wait_for_an_answer(server, args.model, port)
                    seconds.append(time.perf_counter() - began)
                    if start == args.starts - 1:
                        alone = tokens_a_second(args.model, port, requests=1, rounds=5)
                        together = tokens_a_second(args.model, port, MANY, rounds=3)
                finally:
                    server.terminate()
    starts = ", ".join(f"{each:.0f} s" for each in seconds)
    return (
        f"{name:14} first answer after {starts}; tokens a second: {alone:.1f} alone, {together:.0f} with {MANY} at once"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--servers", nargs="+", choices=commands("", 0), default=list(commands("", 0)))
    parser.add_argument("--starts", type=int, default=2)
    parser.add_argument("--log", action="store_true", help="show the servers' logs")
    args = parser.parse_args()
    for name in args.servers:
        print(measure(name, args), flush=True)


if __name__ == "__main__":
    main()
