"""What steering and monitors cost in vLLM, beside plain vLLM in the same run. Needs the environment of make test-vllm.

Each engine lives in a process of its own and sleeps while another is timed. A setup and the baseline take turns step
by step, since a shared machine's speed drifts by more from one second to the next than steering costs.
"""

import argparse
import asyncio
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from scipy import stats

import steerline as sl
from inputs import directions
from steerline_server.engines.vllm.options import SITES
from vllm_environment import BENCHMARK

REQUESTS = 64
PROMPT_TOKENS = 32
NEW_TOKENS = 32
LIMITS = {"max_model_len": 256, "max_num_seqs": REQUESTS, "max_num_batched_tokens": 2048}
# By default glibc maps large tensors anew or not by the chances of a process's heap, which moves its speed by a fifth.
_STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(256 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
_SPIN_SECONDS = 0.02  # for which an engine's idle threads still hold the cores


class Setup(NamedTuple):
    engine: str  # setups that name the same engine share its process
    options: dict  # for the engine's `run`


# The first setup of each comparison is its baseline.
COMPARISONS = {
    "steering": {
        "plain vLLM": Setup("plain", {}),
        "plain vLLM again, to show the noise": Setup("plain again", {}),
        "64 distinct steers": Setup("plugin", {"distinct": 64}),
        "64 distinct steers, with all sites on": Setup("all sites", {"distinct": 64}),
        "64 distinct steers, each at every layer": Setup("plugin", {"distinct": 64, "everywhere": True}),
    },
    "monitors": {
        "no monitors": Setup("server", {}),
        "8 monitors": Setup("server", {"monitors": 8}),
    },
}

# Each engine's process has its own of these.
_engine = None
_runs = {}  # the iterators of `_engine.run`, by name


class StockVllm:
    """vLLM's own `LLM`, with our plugin if `plugin_options` are given."""

    def __init__(self, model: str, dtype: str, eager: bool, plugin_options: dict | None) -> None:
        from vllm import LLM

        additional_config = {} if plugin_options is None else {"steerline": plugin_options}
        self.llm = LLM(model, dtype=dtype, enforce_eager=eager, additional_config=additional_config, **LIMITS)
        config = self.llm.llm_engine.model_config
        self.layers = config.get_total_num_hidden_layers()
        vectors = directions(self.layers, config.get_hidden_size(), REQUESTS)
        self.vector_sets = [sl.Vectors({"v": vector}) for vector in vectors.values()]

    def run(self, prompts: list[list[int]], distinct: int = 0, everywhere: bool = False) -> Iterator[int]:
        """Runs the loop of `LLM.generate`, and yields after each step the tokens of the requests that it finished."""
        from vllm import SamplingParams

        core = self.llm.llm_engine
        for index, ids in enumerate(prompts):
            extra = self._steering(index % distinct, everywhere) if distinct else None
            params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, extra_args=extra)
            core.add_request(str(index), {"prompt_token_ids": ids}, params)
        while core.has_unfinished_requests():
            yield sum(len(output.outputs[0].token_ids) for output in core.step() if output.finished)

    def _steering(self, variant: int, everywhere: bool) -> dict:
        """Returns a request's `extra_args`. Variants differ in their vector, and in their layer unless `everywhere`."""
        layers = "all" if everywhere else [(self.layers // 2 + variant) % self.layers]
        steer = {"vector": "v", "layers": layers, "alpha": 0.2, "scale": "relative"}
        return {"steerline": {"steers": [steer], "vectors": self.vector_sets[variant]}}


class ServersVllm:
    """The engine behind `steerline serve --engine vllm`, without gRPC, whose cost would dilute that of monitors."""

    def __init__(self, model: str, dtype: str, eager: bool) -> None:
        from steerline_server.engines.checkpoint import find_checkpoint
        from steerline_server.engines.vllm.client.engine import VllmEngine

        flags = [f"--{name.replace('_', '-')}={value}" for name, value in LIMITS.items()]
        flags.append("--enforce-eager" if eager else "--no-enforce-eager")
        self.engine = VllmEngine(find_checkpoint(model), dtype, max_steers=4, flags=flags)
        self.vector = directions(self.engine.info.layers, self.engine.info.hidden, 1)["v0"]  # [layers, hidden]

    def run(self, prompts: list[list[int]], monitors: int = 0) -> Iterator[int]:
        """Yields the count of all tokens, once: this engine takes its own steps, so the whole run counts as one."""
        from steerline_data.sites import Site
        from steerline_server.engines.generation import Generation, MonitorDirection, Sample

        layers = np.linspace(0, len(self.vector) - 1, monitors, dtype=int).tolist()
        sample = Sample(monitors=[MonitorDirection(Site(layer), self.vector[layer]) for layer in layers])

        async def generate(ids: list[int]) -> list[int]:
            generation = Generation(prompt=tuple(ids), case=(), sample=sample, max_tokens=NEW_TOKENS)
            return [token.id async for token in self.engine.generate(generation, backlog=NEW_TOKENS + 1)]

        async def generate_all() -> list[list[int]]:
            return await asyncio.gather(*(generate(ids) for ids in prompts))

        yield sum(len(tokens) for tokens in asyncio.run(generate_all()))


def start(engine: str, args: argparse.Namespace) -> None:
    """Starts the named engine in this process."""
    global _engine
    if engine == "server":
        _engine = ServersVllm(args.model, args.dtype, args.eager)
        return
    plugin_options = None
    if engine in ("plugin", "all sites"):
        plugin_options = {"max_steers": args.max_steers}
    if engine == "all sites":
        plugin_options["sites"] = SITES
    _engine = StockVllm(args.model, args.dtype, args.eager, plugin_options)


def step(run_name: str, options: dict, seed: list[int]) -> tuple[float, int]:
    """Takes the next step of a run on this process's engine. Returns its seconds, and the tokens that it finished."""
    if run_name not in _runs:
        prompts = np.random.default_rng(seed).integers(100, 30000, (REQUESTS, PROMPT_TOKENS))  # nothing to cache
        _runs[run_name] = _engine.run(prompts.tolist(), **options)
    began = time.perf_counter()
    tokens = next(_runs[run_name])
    return time.perf_counter() - began, tokens


def race(processes: dict, setups: dict[str, Setup], seed: list[int]) -> dict[str, float]:
    """Runs the setups a step at a time, in a random order, and returns the seconds of each."""
    seconds = dict.fromkeys(setups, 0.0)
    tokens_left = dict.fromkeys(setups, REQUESTS * NEW_TOKENS)
    rng = np.random.default_rng(seed)
    while unfinished := [name for name in setups if tokens_left[name]]:
        for name in rng.permutation(unfinished):
            setup = setups[name]
            prompts_seed = [*seed, len(name)]  # so that two setups on one engine have different prompts
            pending = processes[setup.engine].submit(step, f"{name} {seed}", setup.options, prompts_seed)
            step_seconds, tokens = pending.result()
            seconds[name] += step_seconds
            tokens_left[name] -= tokens
            time.sleep(_SPIN_SECONDS)
    return seconds


def print_cost(name: str, baseline: str, races: list[dict[str, float]]) -> None:
    baseline_seconds = np.array([seconds[baseline] for seconds in races])
    own_seconds = np.array([seconds[name] for seconds in races])
    costs = 100 * (own_seconds / baseline_seconds - 1)
    low, high = stats.ttest_1samp(costs, 0).confidence_interval()
    rate = REQUESTS * NEW_TOKENS / np.median(baseline_seconds)
    print(f"{name:40} {costs.mean():+5.1f}% time (95%: {low:+.1f} to {high:+.1f}); {baseline}: {rate:.0f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=COMPARISONS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["bfloat16", "float32"])
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--max-steers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    os.environ.update(BENCHMARK | _STEADY_HEAP)
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))

    setups = COMPARISONS[args.what]
    baseline, *others = setups
    races = {name: [] for name in others}
    with ExitStack() as stack:
        processes = {}  # by engine
        for setup in setups.values():
            if setup.engine not in processes:
                process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                process.submit(start, setup.engine, args).result()
                processes[setup.engine] = process
        # A setup's rounds follow one another, since a process that has long been idle is slower at first.
        for index, name in enumerate(others):
            for turn in range(args.rounds + 1):
                pair = {baseline: setups[baseline], name: setups[name]}
                seconds = race(processes, pair, seed=[turn, index])
                if turn > 0:  # the first only warms up
                    races[name].append(seconds)

    mode = "eager" if args.eager else "compiled"
    print(f"{args.model}, {args.dtype}, {mode}, {REQUESTS} x ({PROMPT_TOKENS} + {NEW_TOKENS}) tokens")
    for name in others:
        print_cost(name, baseline, races[name])


if __name__ == "__main__":
    main()
