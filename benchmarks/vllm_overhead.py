"""What steering and monitors cost in vLLM, beside plain vLLM in the same run. Needs the environment of make test-vllm.

Each engine lives in a process of its own and sleeps while another is timed. The cases take turns, round after round.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

import steerline as sl
from vllm_environment import BENCHMARK
from workloads import directions

REQUESTS, PROMPT, NEW = 64, 32, 32
LIMITS = {"max_model_len": 256, "max_num_seqs": REQUESTS, "max_num_batched_tokens": 2048}
# name -> the engine, and what it is asked for. The first is the baseline.
CASES = {
    "steering": {
        "plain vLLM": ("plain", {}),
        "plugin on, no steers": ("plugin", {}),
        "1 distinct steer": ("plugin", {"distinct": 1}),
        "64 distinct steers": ("plugin", {"distinct": 64}),
        "64 distinct steers, each at every layer": ("plugin", {"distinct": 64, "everywhere": True}),
    },
    "monitors": {"no monitors": ("service", {}), "8 monitors": ("service", {"monitors": 8})},
}
engine = None  # in each engine's own process


class Stock:
    def __init__(self, model: str, dtype: str, eager: bool, plugin: dict | None) -> None:
        from vllm import LLM

        ours = {} if plugin is None else {"steerline": plugin}
        self.llm = LLM(model, dtype=dtype, enforce_eager=eager, additional_config=ours, **LIMITS)
        config = self.llm.llm_engine.model_config
        self.layers = config.get_total_num_hidden_layers()
        rows = directions(self.layers, config.get_hidden_size(), REQUESTS).values()
        self.vectors = [sl.Vectors({"v": one}) for one in rows]

    def run(self, prompts: list[list[int]], distinct: int = 0, everywhere: bool = False) -> list[int]:
        from vllm import SamplingParams

        params = []
        for index in range(len(prompts)):
            extra = None
            if distinct:
                # Distinct steers differ in their vector and, unless they are at every layer, in their layer too.
                layers = "all" if everywhere else [(self.layers // 2 + index % distinct) % self.layers]
                steer = {"vector": "v", "layers": layers, "alpha": 0.2, "scale": "relative"}
                extra = {"steerline": {"steers": [steer], "vectors": self.vectors[index % distinct]}}
            params.append(SamplingParams(temperature=0, max_tokens=NEW, ignore_eos=True, extra_args=extra))
        outputs = self.llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        return [token for output in outputs for token in output.outputs[0].token_ids]


class Service:
    """The engine behind `steerline serve --engine vllm`, without gRPC, whose cost would dilute that of monitors."""

    def __init__(self, model: str, dtype: str, eager: bool) -> None:
        from steerline_server.engines.checkpoint import find_checkpoint
        from steerline_server.engines.vllm.engine import VllmEngine

        flags = [f"--{name.replace('_', '-')}={value}" for name, value in LIMITS.items()] + ["--enforce-eager"] * eager
        self.engine = VllmEngine(find_checkpoint(model), dtype, 4, flags)
        self.rows = directions(self.engine.info.layers, self.engine.info.hidden, 1)["v0"].astype(np.float32)

    def run(self, prompts: list[list[int]], monitors: int = 0) -> list[int]:
        from steerline_server.engines.base import Generation

        probes = [(int(layer), self.rows[layer]) for layer in np.linspace(0, len(self.rows) - 1, monitors, dtype=int)]

        async def one(ids: list[int]) -> list[int]:
            generation = Generation(tuple(ids), (), probes, NEW, frozenset(), 0, 1, 0, None, None)
            return [token.id async for token in self.engine.generate(generation)]

        async def together() -> list[int]:
            return [token for tokens in await asyncio.gather(*map(one, prompts)) for token in tokens]

        return asyncio.run(together())


def start(kind: str, model: str, dtype: str, eager: bool, max_steers: int) -> None:
    global engine
    plugin = {"max_steers": max_steers} if kind == "plugin" else None
    engine = Service(model, dtype, eager) if kind == "service" else Stock(model, dtype, eager, plugin)


def timed(seed: list[int], asked: dict) -> float:
    prompts = np.random.default_rng(seed).integers(100, 30000, (REQUESTS, PROMPT)).tolist()  # nothing to cache
    began = time.perf_counter()
    tokens = engine.run(prompts, **asked)
    assert len(tokens) == REQUESTS * NEW
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=CASES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--max-steers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    os.environ.update(BENCHMARK)
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    cases = CASES[args.what]
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    with ExitStack() as stack:
        pools = {}
        for kind in dict.fromkeys(kind for kind, _ in cases.values()):
            pools[kind] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            pools[kind].submit(start, kind, args.model, args.dtype, args.eager, args.max_steers).result()
        for turn in range(args.rounds + 1):  # the first round warms up
            for name in list(cases)[:: (-1) ** turn]:
                kind, asked = cases[name]
                seconds[name].append(pools[kind].submit(timed, [turn, len(name)], asked).result())
    print(
        f"{args.model}, {args.dtype}, {'eager' if args.eager else 'compiled'}, {REQUESTS} x ({PROMPT} + {NEW}) tokens"
    )
    baseline = np.array(next(iter(seconds.values()))[1:])
    for name, times in seconds.items():
        cost = 100 * (times[1:] / baseline - 1)
        rate = REQUESTS * NEW / statistics.median(times[1:])
        print(f"{name:42} {rate:6.0f} tokens/s  {np.median(cost):+5.1f}% time ({cost.min():+.1f} to {cost.max():+.1f})")


if __name__ == "__main__":
    main()
