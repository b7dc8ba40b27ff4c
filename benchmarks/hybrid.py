"""The plain path on a hybrid with random weights: a last-token sweep and generations, beside transformers with hooks.

The model is a Qwen3.5 of 12 layers and width 512, in which three layers of four are recurrent.
"""

import argparse
import copy
import json
import statistics
import warnings
from pathlib import Path

import torch
import transformers

import steerline as sl
import summary
from contenders import Contenders, Round
from generation import AddedSteer, generation_round
from inputs import VECTORS, rating_prompts, story_prompts
from machine import describe_device
from peers import Hooks
from random_model import random_model
from run import sparing_the_collector
from steerline_server.engines.torch.allocator import reuse_freed_memory
from timing import timed
from workloads import ALPHAS, LAST_TOKEN_VECTORS, PROBS_ONLY

_SHAPE = {
    "num_hidden_layers": 12,
    "vocab_size": 32768,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_SWEEP_PROMPTS = 24  # as in run.py's last-token-sweep, which has the same prompts and the same grid
_STEERS_AT_ONCE = (1, 2, 4)  # the cached peer counts with the best of these
_GENERATIONS = 16
_NEW_TOKENS = 48


class CopiedCacheHooks:
    """As `CachedHooks`. But a recurrent state cannot forget a token, so each batch of steers takes a copy."""

    def __init__(self, hooks):
        self.hooks = hooks

    @torch.inference_mode()
    def prefill(self, prompts):
        self.inputs = self.hooks.encode(prompts)
        all_but_last = {name: tensor[:, :-1] for name, tensor in self.inputs.items()}
        self.cache = self.hooks.decoder(**all_but_last, use_cache=True).past_key_values

    @torch.inference_mode()
    def score(self, steers):
        """Returns the probs [prompts, steers, choices]."""
        mask = self.inputs["attention_mask"]
        rows = torch.arange(len(mask), device=mask.device).repeat_interleave(len(steers))
        cache = copy.deepcopy(self.cache)
        cache.reorder_cache(rows)
        last = {name: self.inputs[name][rows, -1:] for name in ("input_ids", "position_ids")}
        with self.hooks.steering_each(steers):
            output = self.hooks.decoder(**last, attention_mask=mask[rows], past_key_values=cache)
        head = self.hooks.model.lm_head.weight[self.hooks.choices]  # [choices, hidden]
        logits = output.last_hidden_state[:, -1].float() @ head.float().T
        return logits.softmax(-1).unflatten(0, (-1, len(steers))).cpu().numpy()


def last_token_sweep(contenders, seed):
    """Runs the whole grid on Steerline. A peer's pass costs the same for every steer, so it runs only one."""
    prompts = rating_prompts(contenders.sized(_SWEEP_PROMPTS), seed)
    steer = contenders.unit_steer((seed * 11 + 3) % contenders.layers, "last")
    points = contenders.layers * LAST_TOKEN_VECTORS * len(ALPHAS)
    round_ = Round(truth=lambda exact: exact.score(prompts, steer))

    with contenders.watching("steerline", round_):
        probs, seconds = contenders.ours.sweep(prompts, LAST_TOKEN_VECTORS, ALPHAS, steer, PROBS_ONLY)
    round_.rates["steerline"] = len(prompts) * points / seconds
    round_.answers["steerline"] = probs

    probs, seconds = timed(contenders.hooks.score, prompts, steer)
    round_.rates["hooks"] = len(prompts) / seconds
    round_.answers["hooks"] = probs

    cached = CopiedCacheHooks(contenders.hooks)
    prefill_seconds = timed(cached.prefill, prompts).seconds
    seconds_per_steer = []
    for at_once in _STEERS_AT_ONCE:
        batches = [timed(cached.score, [steer] * at_once) for _ in range(3)]
        seconds_per_steer.append(statistics.median(batch.seconds for batch in batches) / at_once)
    round_.rates["cached"] = len(prompts) * points / (prefill_seconds + min(seconds_per_steer) * points)
    round_.answers["cached"] = batches[-1].result[:, -1]
    return round_


def distinct_steers(contenders, seed):
    """Generates from prompts of two to four sentences, each under a steer of its own."""
    texts = []
    steers = []
    for index in range(_GENERATIONS):
        texts += story_prompts(1, 1000 * seed + index, sentences=2 + index % 3)
        steers.append(AddedSteer(f"v{index % VECTORS}", index % contenders.layers, "all"))
    return generation_round(contenders, seed, texts, steers, _NEW_TOKENS, contenders.peers())


def hybrid_model(parent):
    """Returns the path of the model's folder in `parent`, after writing it if it is not there."""
    folder = parent / "random-hybrid"
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        config = transformers.Qwen3_5TextConfig(**_SHAPE)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(random_model("random-small", parent)).save_pretrained(folder)
    return str(folder.resolve())


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sweep's prompts")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.set_defaults(release=None)
    return parser.parse_args()


def main():
    args = arguments()
    warnings.simplefilter("ignore", sl.LowMassWarning)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    reuse_freed_memory()  # as the server does
    model = hybrid_model(args.out)
    with Contenders(model, args) as contenders, sparing_the_collector():
        path = contenders.ours.client.info().path
        sweeps = [last_token_sweep(contenders, seed) for seed in range(args.rounds)]
        generations = [distinct_steers(contenders, seed) for seed in range(args.rounds)]
        peak_gb = contenders.ours.peak_gigabytes()

    exact = Hooks(model, "float32", args.device)
    summaries = {
        "last-token-sweep": summary.summarise(sweeps, "scores", model, exact),
        f"{_GENERATIONS}-steers": summary.summarise(generations, "tokens", model, exact),
    }
    figures = {"dtype": args.dtype, "device": describe_device(args.device), "path": path, "peak_gb": peak_gb}
    for name, workload in summaries.items():
        print(*summary.lines(name, workload), sep="\n")
    print(json.dumps(figures))
    (args.out / "hybrid.json").write_text(json.dumps(figures | {"workloads": summaries}, indent=1))
    if problems := list(summary.disagreements(summaries, args.dtype)):
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
