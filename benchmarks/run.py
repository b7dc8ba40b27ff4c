"""Steerline through gRPC beside its peers, in one run. Writes JSON and a chart. See docs/performance.md."""

import argparse
import gc
import json
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import attribution
import generation
import host
import patching
import roofline
import steerline as sl
import summary
import workloads
from contenders import Contenders, Round
from growth import growth, loss_memory
from machine import describe_device, native_dtype
from peers import Hooks
from products import products
from random_model import SHAPES, random_model
from steerline_server.engines.torch.allocator import reuse_freed_memory

MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


class Workload(NamedTuple):
    run_round: Callable[[Contenders, int], Round]  # takes the round's seed
    unit: str  # of its rates
    model: str


class Check(NamedTuple):
    run: Callable[[Contenders], dict]
    model: str


# These are written for GPT-2's tokens and modules, so --model leaves them out.
INDIRECT_OBJECT_WORKLOADS = {
    "gpt2-verified-estimates": Workload(attribution.verified_estimates, "scores", GPT2),
    "gpt2-estimates": Workload(attribution.estimates, "scores", GPT2),
    "gpt2-circuit": Workload(attribution.circuit, "pairs", GPT2),
}
INDIRECT_OBJECT_CHECKS = {
    "gpt2-circuit-memory": Check(attribution.circuit_memory, GPT2),
    "gpt2-held-out-circuit": Check(attribution.held_out_circuit, GPT2),
}
WORKLOADS = {
    "one-stream": Workload(generation.one_stream, "tokens", MEDIUM),
    "last-token-sweep": Workload(workloads.last_token_sweep, "scores", MEDIUM),
    "kl-sweep": Workload(workloads.kl_sweep, "scores", MEDIUM),
    "all-position-sweep": Workload(workloads.all_position_sweep, "scores", MEDIUM),
    "last-token-dump": Workload(workloads.last_token_dump, "prompts", MEDIUM),
    "every-token-dump": Workload(workloads.every_token_dump, "tokens", MEDIUM),
    "32-clients": Workload(workloads.many_clients, "scores", MEDIUM),
    "rescoring": Workload(workloads.rescoring, "scores", MEDIUM),
    "gpt2-sweep": Workload(workloads.small_sweep, "scores", GPT2),
    "gpt2-patching": Workload(patching.late_difference, "scores", GPT2),
    "gpt2-head-patching": Workload(patching.heads, "scores", GPT2),
    **INDIRECT_OBJECT_WORKLOADS,
    "patching": Workload(patching.early_difference, "scores", MEDIUM),
    "generation": Workload(generation.unrelated_prompts, "tokens", SMALL),
    "generation-from-4-prompts": Workload(generation.shared_prompts, "tokens", SMALL),
    "64-steers": Workload(generation.distinct_steers, "tokens", MEDIUM),
    "host-sweep": Workload(host.sweep, "scores", "near-empty"),
    "host-dump": Workload(host.dump, "prompts", "near-empty"),
    "host-generation": Workload(host.generate, "tokens", "near-empty"),
}
# Each of these runs once, and returns figures of its own kind.
CHECKS = {
    "small-calls": Check(workloads.small_calls, MEDIUM),
    "growth": Check(growth, MEDIUM),
    "loss-memory": Check(loss_memory, MEDIUM),
    "products": Check(products, MEDIUM),
    "stream-memory": Check(generation.stream_memory, MEDIUM),
    **INDIRECT_OBJECT_CHECKS,
}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"for every workload, in place of its own; also {', '.join(SHAPES)}")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where it is native")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the prompts of sweeps and dumps")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *CHECKS])
    parser.add_argument("--release", type=Path, help="a folder with the last release's source")
    parser.add_argument("--vllm", metavar="PYTHON", help="the Python that has vLLM")
    parser.add_argument("--lens", metavar="FOLDER", help="where vllm-lens is installed")
    parser.add_argument("--transformer-lens", metavar="FOLDER", help="where TransformerLens is installed")
    parser.add_argument("--llama-cpp", nargs="+", default=[], metavar="FOLDER", help="with the programs of each build")
    parser.add_argument("--nnsight", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    args.dtype = args.dtype or native_dtype(args.device)
    if not args.only:
        left_out = [*INDIRECT_OBJECT_WORKLOADS, *INDIRECT_OBJECT_CHECKS] if args.model else []
        args.only = [name for name in [*WORKLOADS, *CHECKS] if name not in left_out]
    return args


def names_by_model(args):
    """Returns the names of the chosen workloads and checks, grouped by the model that they run on."""
    groups = defaultdict(list)
    for name in args.only:
        usual_model = (WORKLOADS | CHECKS)[name].model
        groups[args.model or usual_model].append(name)
    return groups


@contextmanager
def measuring(name, failures):
    """Announces a workload or a check. If it fails, that is added to `failures` and the run goes on."""
    print(f"Measuring {name}", flush=True)
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures.append(f"{name}: {error!r:.300}")


def run_workloads(contenders, names, round_count, failures):
    """Returns the rounds of each workload that did not fail, with their rooflines."""
    rounds_by_name = {}
    for name in names:
        with measuring(name, failures):
            rounds = [WORKLOADS[name].run_round(contenders, seed) for seed in range(round_count)]
            rounds_by_name[name] = rounds
            last_rates = {contender: round(rate, 1) for contender, rate in rounds[-1].rates.items()}
            print("  last round:", last_rates, flush=True)
    roofline.add_rooflines([round_ for rounds in rounds_by_name.values() for round_ in rounds])
    return rounds_by_name


@contextmanager
def sparing_the_collector():
    """Hides the objects of torch and transformers from the collector, for as long as the block lasts.

    Our client runs in this process, and would pay for walking them. The release's has a process without them.
    """
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def measure(model, names, args, figures):
    """Returns each workload's summary. The checks' results and the server's memory go into `figures`."""
    workload_names = [name for name in names if name in WORKLOADS]
    check_names = [name for name in names if name in CHECKS]
    with Contenders(model, args) as contenders:
        with sparing_the_collector():
            rounds_by_name = run_workloads(contenders, workload_names, args.rounds, figures["failures"])
        figures[Path(model).name] = {
            "weights_gb": contenders.hooks.model.get_memory_footprint() / 1e9,
            "kv_cache_gb": contenders.ours.client.info().cache["kv_cache_bytes"] / 1e9,
            "peak_gb": contenders.ours.peak_gigabytes(),
        }
        for name in check_names:
            with measuring(name, figures["failures"]):
                figures[name] = CHECKS[name].run(contenders)
        del contenders.hooks  # the rounds' truths keep `contenders` alive

    exact = Hooks(model, "float32", args.device)  # loaded last, when the contenders' memory is free
    return {
        name: summary.summarise(rounds, WORKLOADS[name].unit, model, exact) for name, rounds in rounds_by_name.items()
    }


def main():
    args = arguments()
    warnings.simplefilter("ignore", sl.LowMassWarning)
    transformers.logging.disable_progress_bar()
    reuse_freed_memory()  # as the server does: without it, page faults halve the cached peer's rate
    device = describe_device(args.device)
    figures = {"dtype": args.dtype, "device": device, "torch": torch.__version__, "failures": []}
    args.out.mkdir(parents=True, exist_ok=True)

    summaries = {}
    for model, names in names_by_model(args).items():
        name_or_folder = random_model(model, args.out, args.device) if model in SHAPES else model
        for name, workload in measure(name_or_folder, names, args, figures).items():
            summaries[name] = workload
            print(*summary.lines(name, workload), sep="\n", flush=True)
        (args.out / "figures.json").write_text(json.dumps(figures | {"workloads": summaries}, indent=1))

    for name, value in figures.items():
        print(f"{name}: {json.dumps(value)}")
    summary.draw(summaries, f"{args.dtype}, {device}", args.out / "chart.png")
    print(f"Wrote figures.json and chart.png in {args.out}")
    problems = [*figures["failures"], *summary.disagreements(summaries, args.dtype)]
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
