"""The HTTP port: 32 streams beside gRPC's, and lm-evaluation-harness beside its own `steered` back end."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai
import torch
import transformers
from lm_eval import simple_evaluate
from lm_eval.models.hf_steered import SteeredModel
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

import steerline as sl
from inputs import directions, story_prompts
from machine import native_dtype
from run import SMALL
from served import read_addresses
from steerline_server.engines.torch.allocator import reuse_freed_memory
from timing import Timed, timed

STREAMS = 32
NEW_TOKENS = 48
LAYER = 12
ALPHA = 0.25
STEER = {"vector": "v0", "layers": [LAYER], "alpha": ALPHA}
_TASK = "everyday_choices"
_WARM_UP_SEED = 1000  # each seed draws few-shot examples of its own, so no round finds these in a cache


@contextmanager
def serving(folder, dtype):
    """Serves the vectors in `folder`, with `STEER` as a preset. Yields the URL for HTTP and the address for gRPC."""
    (folder / "presets.jsonl").write_text(json.dumps({"case": "steered", "steers": [STEER]}))
    command = [Path(sys.executable).with_name("steerline"), "serve", SMALL, "--dtype", dtype, "--port", "0"]
    command += ["--http-port", "0", "--vectors", folder / "v.safetensors", "--presets", folder / "presets.jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            addresses = read_addresses(server)
            yield addresses["OpenAI's"], addresses["Serving"]
        finally:
            server.terminate()


async def stream_rates(url, address, seed):
    """Returns the tokens a second of many streams at once, over HTTP and over gRPC."""
    options = {"max_tokens": NEW_TOKENS, "temperature": 0}
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as api, sl.AsyncClient(address) as client:

        async def by_http(prompt):
            stream = await api.completions.create(
                model="steered", prompt=prompt, stream=True, extra_body={"ignore_eos": True}, **options
            )
            return [chunk async for chunk in stream]

        async def by_grpc(prompt):
            stream = client.generate(prompt, steers=[sl.Steer(**STEER)], ignore_eos=True, **options)
            return [token async for token in stream]

        order = (by_http, by_grpc) if seed % 2 == 0 else (by_grpc, by_http)
        rates = {}
        for turn, generate in enumerate(order):
            await generate("Once")  # to warm up
            prompts = story_prompts(STREAMS, 2 * seed + turn)  # new ones for each turn, so that none is cached
            began = time.perf_counter()
            streams = await asyncio.gather(*(generate(prompt) for prompt in prompts))
            seconds = time.perf_counter() - began
            rates[generate] = sum(len(tokens) for tokens in streams) / seconds
    return rates[by_http], rates[by_grpc]


def evaluate(back_end, tasks, questions, seed):
    """Runs the harness, and returns its log-likelihoods [questions, choices] as a `Timed`."""
    options = {"tasks": [_TASK], "task_manager": tasks, "limit": questions, "fewshot_random_seed": seed}
    results, seconds = timed(simple_evaluate, back_end, bootstrap_iters=0, **options)
    log_likelihoods = []
    for sample in results["samples"][_TASK]:
        log_likelihoods.append([log_likelihood for log_likelihood, _is_greedy in sample["filtered_resps"]])
    return Timed(np.array(log_likelihoods), seconds)


def steered_back_end(folder, direction, dtype):
    """Returns the harness's own back end, with the same steer as `STEER`."""
    hook = {
        "steering_vector": torch.tensor(direction[None]),
        "steering_coefficient": ALPHA,
        "action": "add",
        "bias": None,
        "head_index": None,
    }
    torch.save({f"layers.{LAYER}": hook}, folder / "steer.pt")
    return SteeredModel(SMALL, str(folder / "steer.pt"), device="cpu", dtype=dtype)


def use_best_batch_size(back_end, tasks):
    seconds = {}
    for size in (1, 4, 16):
        back_end.batch_size_per_gpu = size
        seconds[size] = evaluate(back_end, tasks, questions=4, seed=0).seconds
    back_end.batch_size_per_gpu = min(seconds, key=seconds.get)


def compare_in_harness(url, folder, direction, dtype, args):
    """Prints the harness's time on our HTTP port and on its own back end, and checks that the two agree."""
    tasks = TaskManager(include_path="examples/lm_eval", include_defaults=False)
    theirs = steered_back_end(folder, direction, dtype)
    ours = LocalCompletionsAPI(
        base_url=f"{url}/completions", model="steered", tokenizer=SMALL, tokenizer_backend="huggingface", batch_size=256
    )
    for back_end in (ours, theirs):
        evaluate(back_end, tasks, questions=1, seed=_WARM_UP_SEED)
    use_best_batch_size(theirs, tasks)

    tolerance = 1e-3 if dtype == "float32" else 1
    for seed in range(args.rounds):
        our_answers, our_seconds = evaluate(ours, tasks, args.questions, seed)
        their_answers, their_seconds = evaluate(theirs, tasks, args.questions, seed)
        print(
            f"lm-eval: {our_seconds:.1f} s, and `steered` {their_seconds:.1f} s at batch size {theirs.batch_size}: "
            f"{their_seconds / our_seconds:.2f}x. "
            f"The log-likelihoods differ by up to {abs(our_answers - their_answers).max():.1e}."
        )
        assert np.allclose(our_answers, their_answers, atol=tolerance, rtol=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--questions", type=int, default=32)
    args = parser.parse_args()
    dtype = native_dtype("cpu")
    config = transformers.AutoConfig.from_pretrained(SMALL)
    reuse_freed_memory()
    print(f"{SMALL}, {dtype}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        vectors = sl.Vectors(directions(config.num_hidden_layers, config.hidden_size, 1))
        vectors.save(folder / "v.safetensors")
        with serving(folder, dtype) as (url, address):
            for seed in range(args.rounds):
                http, grpc = asyncio.run(stream_rates(url, address, seed))
                print(f"{STREAMS} streams: {http:.0f} tokens a second, and gRPC {grpc:.0f}: {http / grpc:.0%}")
            compare_in_harness(url, folder, vectors["v0"][LAYER], dtype, args)


if __name__ == "__main__":
    main()
