"""Steerline through gRPC beside its peers, in one run. Writes JSON and a chart. See docs/performance.md."""

import argparse
import json
import warnings
from contextlib import ExitStack, closing
from pathlib import Path

import torch
import transformers

import callers
import contests
import limit
import steerline as sl
import summary
from growth import growth, peak_gigabytes
from lens import Lens
from peers import Hooks, Nnsight
from steerline_server.engines.torch.allocator import reuse_freed_memory
from workloads import CHOICES, directions, rating_prompts

CONTESTS = {
    "last-token-sweep": (contests.last_token_sweep, "scores"),
    "all-position-sweep": (contests.all_position_sweep, "scores"),
    "last-token-dump": (contests.last_token_dump, "prompts"),
    "every-token-dump": (contests.every_token_dump, "tokens"),
    "32-clients": (callers.concurrent_scores, "scores"),
    "generation": (callers.generation, "tokens"),
}
CHECKS = {"small-calls": callers.small_calls_during_a_dump, "growth": growth}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=[*CONTESTS, *CHECKS], default=[*CONTESTS, *CHECKS])
    parser.add_argument("--lens", nargs=2, metavar=("PYTHON", "PACKAGES"), help="vLLM's Python, and vllm-lens's folder")
    parser.add_argument("--nnsight", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    return parser.parse_args()


def measure(args, figures):
    """The contests' rounds. The checks' results go into `figures`."""
    with ExitStack() as stack:
        hooks, others = Hooks(args.model, args.dtype, args.device), {}
        if args.lens:
            others["vllm-lens"] = stack.enter_context(closing(Lens(*args.lens, args.model, args.dtype, hooks.choices)))
        if args.nnsight:
            others["nnsight"] = Nnsight(args.model, args.dtype)
        client = stack.enter_context(sl.launch(args.model, dtype=args.dtype, device=args.device))
        vectors = sl.Vectors(directions(client.info().layers, client.info().hidden, 4))
        on = contests.Field(client, hooks, others, vectors, scale=1 if args.device == "cpu" else 16)

        warm_up = rating_prompts(contests.PROMPTS, 1001)
        client.sweep(warm_up, CHOICES, vectors, alphas=contests.ALPHAS, positions="last")
        for peer in on.peers(*others).values():
            peer.score(warm_up, on.cell(0, "last"))
        rounds = {}
        for name in (name for name in CONTESTS if name in args.only):
            print(f"Measuring {name}", flush=True)
            rounds[name] = [CONTESTS[name][0](on, seed) for seed in range(args.rounds)]
        limit.add_limits([done for each in rounds.values() for done in each])
        figures["weights_gb"], figures["peak_gb"] = hooks.model.get_memory_footprint() / 1e9, peak_gigabytes()
        if "last-token-sweep" in rounds:
            figures["cached_batch"] = on.cached_batch * contests.PROMPTS
        for name in (name for name in CHECKS if name in args.only):
            print(f"Measuring {name}", flush=True)
            figures[name] = CHECKS[name](on)
    return rounds


def main():
    args = arguments()
    warnings.simplefilter("ignore", sl.LowMassWarning)
    transformers.logging.disable_progress_bar()
    reuse_freed_memory()  # as the server does: without it, page faults halve the cached peer's rate
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    device = cpu if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    figures = {"model": args.model, "dtype": args.dtype, "device": device, "torch": torch.__version__}
    rounds = measure(args, figures)
    exact = Hooks(args.model, "float32", args.device)  # only now, when the contenders' memory is free
    workloads = {name: summary.summarise(each, CONTESTS[name][1], exact) for name, each in rounds.items()}

    for name, value in figures.items():
        print(f"{name}: {json.dumps(value)}")
    for name, workload in workloads.items():
        print(*summary.lines(name, workload), sep="\n")
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "figures.json").write_text(json.dumps(figures | {"workloads": workloads}, indent=1))
    summary.draw(workloads, f"{Path(args.model).name}, {args.dtype}, {device}", args.out / "chart.png")
    print(f"Wrote figures.json and chart.png in {args.out}")
    raise SystemExit("\n".join(summary.disagreements(workloads, args.dtype)) or None)


if __name__ == "__main__":
    main()
