"""Steerline through gRPC beside its peers, in one run. Writes JSON and a chart. See docs/performance.md."""

import argparse
import json
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

import generation
import host
import patching
import roofline
import steerline as sl
import summary
import workloads
from contenders import Contenders
from growth import growth, loss_memory
from peers import Hooks
from products import products
from random_model import SHAPES, random_model
from steerline_server.engines.torch.allocator import reuse_freed_memory

MEDIUM, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
# name -> one round, the unit of its rates, and its model
WORKLOADS = {
    "last-token-sweep": (workloads.last_token_sweep, "scores", MEDIUM),
    "kl-sweep": (workloads.kl_sweep, "scores", MEDIUM),
    "all-position-sweep": (workloads.all_position_sweep, "scores", MEDIUM),
    "last-token-dump": (workloads.last_token_dump, "prompts", MEDIUM),
    "every-token-dump": (workloads.every_token_dump, "tokens", MEDIUM),
    "32-clients": (workloads.many_clients, "scores", MEDIUM),
    "rescoring": (workloads.rescoring, "scores", MEDIUM),
    "gpt2-sweep": (workloads.small_sweep, "scores", GPT2),
    "gpt2-patching": (patching.late_difference, "scores", GPT2),
    "gpt2-head-patching": (patching.heads, "scores", GPT2),
    "patching": (patching.early_difference, "scores", MEDIUM),
    "generation": (generation.unrelated_prompts, "tokens", SMALL),
    "generation-from-4-prompts": (generation.shared_prompts, "tokens", SMALL),
    "64-steers": (generation.distinct_steers, "tokens", MEDIUM),
    "host-sweep": (host.sweep, "scores", "near-empty"),
    "host-dump": (host.dump, "prompts", "near-empty"),
    "host-generation": (host.generate, "tokens", "near-empty"),
}
# These are on the medium model.
CHECKS = {"small-calls": workloads.small_calls, "growth": growth, "loss-memory": loss_memory, "products": products}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"for every workload, in place of its own; also {', '.join(SHAPES)}")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where it is native")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the prompts of sweeps and dumps")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *CHECKS], default=[*WORKLOADS, *CHECKS])
    parser.add_argument("--release", type=Path, help="a folder with the last release's source")
    parser.add_argument("--vllm", metavar="PYTHON", help="the Python that has vLLM")
    parser.add_argument("--lens", metavar="FOLDER", help="where vllm-lens is installed")
    parser.add_argument("--transformer-lens", metavar="FOLDER", help="where TransformerLens is installed")
    parser.add_argument("--nnsight", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    args.dtype = args.dtype or native_dtype(args.device)
    return args


def native_dtype(device):
    features = torch.cpu.get_capabilities()
    native = device != "cpu" or any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return "bfloat16" if native else "float32"


@contextmanager
def noting_failure(name, figures):
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        figures["failures"].append(f"{name}: {error!r:.300}")


def measure(model, names, args, figures):
    """Each workload's summary. The checks' results and the server's memory go into `figures`."""
    rounds = {}
    with Contenders(model, args) as on:
        for name in (name for name in names if name in WORKLOADS):
            print(f"Measuring {name}", flush=True)
            with noting_failure(name, figures):
                rounds[name] = [WORKLOADS[name][0](on, seed) for seed in range(args.rounds)]
                print(
                    "  last round:", {who: round(rate, 1) for who, rate in rounds[name][-1].rates.items()}, flush=True
                )
        roofline.add_rooflines([done for each in rounds.values() for done in each])
        figures[Path(model).name] = {
            "weights_gb": on.hooks.model.get_memory_footprint() / 1e9,
            "kv_cache_gb": on.ours.client.info().cache["kv_cache_bytes"] / 1e9,
            "peak_gb": on.ours.peak_gigabytes(),
        }
        for name in (name for name in names if name in CHECKS):
            print(f"Measuring {name}", flush=True)
            with noting_failure(name, figures):
                figures[name] = CHECKS[name](on)
        del on.hooks
    exact = Hooks(model, "float32", args.device)  # only now, when the contenders' memory is free
    return {name: summary.summarise(each, WORKLOADS[name][1], model, exact) for name, each in rounds.items()}


def main():
    args = arguments()
    warnings.simplefilter("ignore", sl.LowMassWarning)
    transformers.logging.disable_progress_bar()
    reuse_freed_memory()  # as the server does: without it, page faults halve the cached peer's rate
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    device = cpu if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    figures = {"dtype": args.dtype, "device": device, "torch": torch.__version__, "failures": []}
    by_model, measured = {}, {}
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        by_model.setdefault(args.model or (WORKLOADS[name][2] if name in WORKLOADS else MEDIUM), []).append(name)
    for model, names in by_model.items():
        place = random_model(model, args.out, args.device) if model in SHAPES else model
        for name, workload in measure(place, names, args, figures).items():
            measured[name] = workload
            print(*summary.lines(name, workload), sep="\n", flush=True)
        (args.out / "figures.json").write_text(json.dumps(figures | {"workloads": measured}, indent=1))

    for name, value in figures.items():
        print(f"{name}: {json.dumps(value)}")
    summary.draw(measured, f"{args.dtype}, {device}", args.out / "chart.png")
    print(f"Wrote figures.json and chart.png in {args.out}")
    raise SystemExit("\n".join([*figures["failures"], *summary.disagreements(measured, args.dtype)]) or None)


if __name__ == "__main__":
    main()
