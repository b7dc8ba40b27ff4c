"""What steering and monitors cost in vLLM, beside plain vLLM in the same run. Needs the environment of make test-vllm.

Each engine lives in a process of its own and sleeps while another is timed. A case and the baseline take turns step by
step, since a shared machine's speed drifts by more from one second to the next than steering costs.
"""

import argparse
import asyncio
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np
from scipy import stats

import steerline as sl
from inputs import directions
from vllm_environment import BENCHMARK

REQUESTS, PROMPT, NEW = 64, 32, 32
_SPIN_SECONDS = 0.02  # for which an engine's idle threads still hold the cores
LIMITS = {"max_model_len": 256, "max_num_seqs": REQUESTS, "max_num_batched_tokens": 2048}
# name -> the engine, and what it is asked for. The first is the baseline.
CASES = {
    "steering": {
        "plain vLLM": ("plain", {}),
        "plain vLLM again, to show the noise": ("plain again", {}),
        "plugin on, no steers": ("plugin", {}),
        "1 distinct steer": ("plugin", {"distinct": 1}),
        "64 distinct steers": ("plugin", {"distinct": 64}),
        "64 distinct steers, each at every layer": ("plugin", {"distinct": 64, "everywhere": True}),
    },
    "monitors": {"no monitors": ("service", {}), "8 monitors": ("service", {"monitors": 8})},
}
engine, running = None, {}  # in each engine's own process


class Stock:
    def __init__(self, model: str, dtype: str, eager: bool, plugin: dict | None) -> None:
        from vllm import LLM

        ours = {} if plugin is None else {"steerline": plugin}
        self.llm = LLM(model, dtype=dtype, enforce_eager=eager, additional_config=ours, **LIMITS)
        config = self.llm.llm_engine.model_config
        self.layers = config.get_total_num_hidden_layers()
        rows = directions(self.layers, config.get_hidden_size(), REQUESTS).values()
        self.vectors = [sl.Vectors({"v": one}) for one in rows]

    def run(self, prompts: list[list[int]], distinct: int = 0, everywhere: bool = False) -> Iterator[int]:
        """The loop of `LLM.generate`. Yields how many tokens each step has finished."""
        from vllm import SamplingParams

        core = self.llm.llm_engine
        for index, ids in enumerate(prompts):
            extra = None
            if distinct:
                # Distinct steers differ in their vector and, unless they are at every layer, in their layer too.
                layers = "all" if everywhere else [(self.layers // 2 + index % distinct) % self.layers]
                steer = {"vector": "v", "layers": layers, "alpha": 0.2, "scale": "relative"}
                extra = {"steerline": {"steers": [steer], "vectors": self.vectors[index % distinct]}}
            params = SamplingParams(temperature=0, max_tokens=NEW, ignore_eos=True, extra_args=extra)
            core.add_request(str(index), {"prompt_token_ids": ids}, params)
        while core.has_unfinished_requests():
            yield sum(len(output.outputs[0].token_ids) for output in core.step() if output.finished)


class Service:
    """The engine behind `steerline serve --engine vllm`, without gRPC, whose cost would dilute that of monitors."""

    def __init__(self, model: str, dtype: str, eager: bool) -> None:
        from steerline_server.engines.checkpoint import find_checkpoint
        from steerline_server.engines.vllm.client.engine import VllmEngine

        flags = [f"--{name.replace('_', '-')}={value}" for name, value in LIMITS.items()] + ["--enforce-eager"] * eager
        self.engine = VllmEngine(find_checkpoint(model), dtype, 4, flags)
        self.rows = directions(self.engine.info.layers, self.engine.info.hidden, 1)["v0"].astype(np.float32)

    def run(self, prompts: list[list[int]], monitors: int = 0) -> Iterator[int]:
        """Its steps are not ours to take, so the whole run counts as one."""
        from steerline_data.sites import Site
        from steerline_server.engines.generation import Generation, MonitorDirection, Sample

        layers = np.linspace(0, len(self.rows) - 1, monitors, dtype=int).tolist()
        sample = Sample(monitors=[MonitorDirection(Site(layer), self.rows[layer]) for layer in layers])

        async def one(ids: list[int]) -> list[int]:
            return [token.id async for token in self.engine.generate(Generation(tuple(ids), (), sample, NEW), NEW + 1)]

        async def together() -> list[int]:
            return [token for tokens in await asyncio.gather(*map(one, prompts)) for token in tokens]

        yield len(asyncio.run(together()))


def start(kind: str, model: str, dtype: str, eager: bool, max_steers: int) -> None:
    global engine
    plugin = {"max_steers": max_steers} if kind == "plugin" else None
    engine = Service(model, dtype, eager) if kind == "service" else Stock(model, dtype, eager, plugin)


def step(name: str, asked: dict, seed: list[int]) -> tuple[float, int]:
    """The seconds that a case's next step takes, and the tokens that it finishes."""
    if name not in running:
        prompts = np.random.default_rng(seed).integers(100, 30000, (REQUESTS, PROMPT)).tolist()  # nothing to cache
        running[name] = engine.run(prompts, **asked)
    began = time.perf_counter()
    tokens = next(running[name])
    return time.perf_counter() - began, tokens


def race(pools: dict, cases: dict, seed: list[int]) -> list[float]:
    """Each case's seconds."""
    seconds, left = dict.fromkeys(cases, 0.0), dict.fromkeys(cases, REQUESTS * NEW)
    rng = np.random.default_rng(seed)
    while any(left.values()):
        for name in rng.permutation([name for name in cases if left[name]]):
            (kind, asked), own = cases[name], [*seed, len(name)]
            took, tokens = pools[kind].submit(step, f"{name} {seed}", asked, own).result()
            seconds[name] += took
            left[name] -= tokens
            time.sleep(_SPIN_SECONDS)
    return list(seconds.values())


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
    baseline, *others = cases
    seconds: dict[str, list[list[float]]] = {name: [] for name in others}
    with ExitStack() as stack:
        pools = {}
        for kind in dict.fromkeys(kind for kind, _ in cases.values()):
            pools[kind] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            pools[kind].submit(start, kind, args.model, args.dtype, args.eager, args.max_steers).result()
        for turn in range(args.rounds + 1):  # the first round warms up
            for index, name in enumerate(others):
                seconds[name].append(race(pools, {one: cases[one] for one in (baseline, name)}, [turn, index]))
    print(
        f"{args.model}, {args.dtype}, {'eager' if args.eager else 'compiled'}, {REQUESTS} x ({PROMPT} + {NEW}) tokens"
    )
    for name, pairs in seconds.items():
        before, after = np.array(pairs[1:]).T
        costs, rate = 100 * (after / before - 1), REQUESTS * NEW / np.median(before)
        low, high = stats.ttest_1samp(costs, 0).confidence_interval()
        print(f"{name:40} {costs.mean():+5.1f}% time (95%: {low:+.1f} to {high:+.1f}); {baseline}: {rate:.0f} tokens/s")


if __name__ == "__main__":
    main()
