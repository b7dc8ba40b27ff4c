"""A last-token sweep through gRPC, beside two ways of writing it with transformers, in the same run."""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import contextmanager

import numpy as np
import torch

import steerline as sl
from peers import Cached, Hooks
from workloads import CHOICES, directions, rating_prompts

PROMPTS, ALPHAS, VECTORS = 24, (-0.15, 0.15), 4
CELLS_AT_ONCE = (2, 4, 8, 16)  # the cached peer gets the best of these, times 24 prompts


@contextmanager
def timed(seconds):
    began = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - began)


def best_batch(cached, cell):
    each = {}
    for count in CELLS_AT_ONCE:
        cached.prefill(rating_prompts(PROMPTS, 1000), count)
        seconds = []
        for _ in range(2):
            with timed(seconds):
                cached.score([cell] * count)
        each[count] = min(seconds) / count
    return min(each, key=each.get)


def matrix_rate(config, dtype):
    """The best FLOP/s of PyTorch's plain and packed products, on the model's widest layer."""
    weight, best = torch.randn(config.intermediate_size, config.hidden_size, dtype=dtype), 0
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
    for rows in (256, 512, 2048) * 8:
        x, seconds = torch.randn(rows, config.hidden_size, dtype=dtype), []
        with timed(seconds):
            torch.nn.functional.linear(x, weight)
        with timed(seconds):
            torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")
        best = max(best, 2 * rows * weight.numel() / min(seconds))
    return best


def unavoidable_flops(hooks, prompts, steers):
    """Each distinct prefix passes every layer, and each score's token the layers above its steer."""
    ids, layers = hooks.tokenizer(prompts)["input_ids"], hooks.model.model.layers
    prefixes = len({tuple(one[: end + 1]) for one in ids for end in range(len(one))})
    passes = prefixes * len(layers) + len(prompts) * steers * sum(range(len(layers)))
    return 2 * passes * sum(weight.numel() for weight in layers[0].parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    hooks = Hooks(args.model, dtype)
    exact, cached = None if dtype == torch.float32 else Hooks(args.model, torch.float32), Cached(hooks)
    layers, hidden = hooks.model.config.num_hidden_layers, hooks.model.config.hidden_size
    vectors = sl.Vectors(directions(layers, hidden, VECTORS))
    units = vectors["v0"] / np.linalg.norm(vectors["v0"], axis=1, keepdims=True)
    cells = layers * VECTORS * len(ALPHAS)
    at_once = best_batch(cached, (units[0], 0, ALPHAS[1]))  # which also warms transformers up
    seconds, errors = defaultdict(list), defaultdict(list)  # for the whole grid
    with sl.launch(args.model, dtype=args.dtype, device="cpu") as client:
        asked = {"alphas": ALPHAS, "scale": "relative", "positions": "last"}
        client.sweep(rating_prompts(2, 1001), CHOICES, vectors, **asked)
        for seed in range(args.rounds):
            prompts, layer = rating_prompts(PROMPTS, seed), (seed * 11 + 3) % layers
            cell, parts = (units[layer], layer, ALPHAS[1]), []
            with timed(seconds["steerline"]):
                table = client.sweep(prompts, CHOICES, vectors, **asked)
            probs = {"steerline": np.array(table.filter(vector="v0", layer=layer, alpha=cell[2])["probs"].to_list())}
            # A peer's pass costs the same for every steer, so a sample of the grid stands for all of it.
            with timed(parts):
                probs["hooks"] = hooks.score(prompts, cell)
            with timed(parts):
                cached.prefill(prompts, at_once)
            for _ in range(3):
                with timed(parts):
                    probs["cached"] = cached.score([cell] * at_once)[:, -1]
            seconds["hooks"].append(parts[0] * cells)
            seconds["cached"].append(parts[1] + statistics.median(parts[2:]) * cells / at_once)
            rate = matrix_rate(hooks.model.config, dtype)
            seconds["limit"].append(unavoidable_flops(hooks, prompts, cells // layers) / rate)
            truth = exact.score(prompts, cell) if exact else probs["hooks"]
            for name in probs:
                errors[name].append(probs[name] - truth)
        tokens = statistics.mean(one.count for one in client.tokenize(prompts))

    print(f"{args.model}, {args.dtype}: {PROMPTS} prompts of {tokens:.0f} tokens x {cells} steers")
    print(f"cached runs at batch {at_once * PROMPTS}; the matrix rate was {rate / 1e9:.0f} GFLOP/s")
    rms = {name: float(np.sqrt(np.mean(np.square(each)))) for name, each in errors.items()}
    for name, each in seconds.items():
        rates = PROMPTS * cells / np.array(each)
        ratio = statistics.median(each) / statistics.median(seconds["steerline"])
        spread = f"{min(rates):.1f} to {max(rates):.1f}"
        error = f", RMS error of probs {rms[name]:.1e}" if name in rms else ""
        print(f"{name:10} {np.median(rates):7.1f} scores/s ({spread}), ours {ratio:.2f}x{error}")
    for name in ("steerline", "cached"):
        if rms[name] > 1.5 * rms["hooks"] if exact else np.abs(errors[name]).max() > 1e-3:
            raise SystemExit(f"{name} disagrees with float32 hooks")


if __name__ == "__main__":
    main()
