"""The plain path on a hybrid with random weights: a last-token sweep and generations, beside transformers with hooks.

The model is a Qwen3.5 of 12 layers and width 512, in which three layers of four are recurrent.
"""

import argparse
import copy
import json
import statistics
import warnings
from pathlib import Path

import psutil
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
_STEERS_AT_ONCE = (1, 2, 4, 8, 16)  # the cached peer counts with the best of these that fits in memory
_REPEATS = 3  # of a peer's pass, whose median counts
_WARM_UP_SEED = 1002  # which no round has
_GENERATIONS = 16
_NEW_TOKENS = 48


class CopiedCacheHooks:
    """As `CachedHooks`. But a recurrent state cannot forget a token, so each batch of steers takes a copy of those."""

    def __init__(self, hooks):
        self.hooks = hooks

    @torch.inference_mode()
    def prefill(self, prompts):
        self.inputs = self.hooks.encode(prompts)
        all_but_last = {name: tensor[:, :-1] for name, tensor in self.inputs.items()}
        self.prefilled = self.hooks.decoder(**all_but_last, use_cache=True).past_key_values
        self._wait_for_the_device()

    @torch.inference_mode()
    def repeat_keys(self, steers_at_once):
        """A pass writes to no keys or values that it is given, so these are repeated once for all batches."""
        mask = self.inputs["attention_mask"]
        self.rows = torch.arange(len(mask), device=mask.device).repeat_interleave(steers_at_once)
        self.cache = _with_the_same_tensors(self.prefilled)
        for layer, is_linear in zip(self.cache.layers, self.cache.is_linear, strict=True):
            if not is_linear:
                layer.reorder_cache(self.rows)
        self._wait_for_the_device()

    @torch.inference_mode()
    def score(self, steers):
        """Returns the probs [prompts, steers, choices]."""
        cache = _with_the_same_tensors(self.cache)
        for layer, is_linear in zip(cache.layers, cache.is_linear, strict=True):
            if is_linear:
                layer.reorder_cache(self.rows)  # which makes the only copy of its states
        last = {name: self.inputs[name][self.rows, -1:] for name in ("input_ids", "position_ids")}
        mask = self.inputs["attention_mask"][self.rows]
        with self.hooks.steering_each(steers):
            output = self.hooks.decoder(**last, attention_mask=mask, past_key_values=cache)
        head = self.hooks.model.lm_head.weight[self.hooks.choices]  # [choices, hidden]
        logits = output.last_hidden_state[:, -1].float() @ head.float().T
        return logits.softmax(-1).unflatten(0, (-1, len(steers))).cpu().numpy()

    def has_room_for(self, steers_at_once):
        """Says whether so many copies of the cache take at most half of the free memory."""
        device = self.hooks.model.device
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
        return 2 * steers_at_once * sum(tensor.nbytes for tensor in _tensors(self.prefilled)) <= free

    def _wait_for_the_device(self):
        if self.hooks.model.device.type == "cuda":
            torch.cuda.synchronize(self.hooks.model.device)


def _tensors(cache):
    for layer, is_linear in zip(cache.layers, cache.is_linear, strict=True):
        if is_linear:
            yield from (*layer.conv_states.values(), *layer.recurrent_states.values())
        else:
            yield from (layer.keys, layer.values)


def _with_the_same_tensors(cache):
    """Copies all of a cache but its keys, values and states, which `deepcopy` finds in its memo."""
    return copy.deepcopy(cache, memo={id(tensor): tensor for tensor in _tensors(cache)})


def _median_of_repeats(work, *args):
    """Returns the result of the last call, and the median of the seconds."""
    calls = [timed(work, *args) for _ in range(_REPEATS)]
    return calls[-1].result, statistics.median(call.seconds for call in calls)


def warm_up(contenders):
    """Runs the peers' sweeps at full size, and short generations. Returns the cached peer's best steers at once."""
    texts = story_prompts(_GENERATIONS, _WARM_UP_SEED)
    steers = [AddedSteer("v0", 0, "all")] * len(texts)
    generation_round(contenders, _WARM_UP_SEED, texts, steers, new_tokens=2, peers=contenders.peers())

    prompts = rating_prompts(contenders.sized(_SWEEP_PROMPTS), _WARM_UP_SEED)
    steer = contenders.unit_steer(0, "last")
    contenders.hooks.score(prompts, steer)
    cached = CopiedCacheHooks(contenders.hooks)
    cached.prefill(prompts)
    seconds_per_steer = {}
    for count in _STEERS_AT_ONCE:
        if count == 1 or cached.has_room_for(count):
            cached.repeat_keys(count)
            seconds_per_steer[count] = min(timed(cached.score, [steer] * count).seconds for _ in range(2)) / count
    return min(seconds_per_steer, key=seconds_per_steer.get)


def last_token_sweep(contenders, seed, steers_at_once):
    """Runs the whole grid on Steerline. A peer's pass costs the same for every steer, so it runs only one."""
    prompts = rating_prompts(contenders.sized(_SWEEP_PROMPTS), seed)
    steer = contenders.unit_steer((seed * 11 + 3) % contenders.layers, "last")
    points = contenders.layers * LAST_TOKEN_VECTORS * len(ALPHAS)
    round_ = Round(truth=lambda exact: exact.score(prompts, steer))

    with contenders.watching("steerline", round_):
        probs, seconds = contenders.ours.sweep(prompts, LAST_TOKEN_VECTORS, ALPHAS, steer, PROBS_ONLY)
    round_.rates["steerline"] = len(prompts) * points / seconds
    round_.answers["steerline"] = probs

    probs, seconds = _median_of_repeats(contenders.hooks.score, prompts, steer)
    round_.rates["hooks"] = len(prompts) / seconds
    round_.answers["hooks"] = probs

    cached = CopiedCacheHooks(contenders.hooks)
    prefill_seconds = timed(cached.prefill, prompts).seconds + timed(cached.repeat_keys, steers_at_once).seconds
    probs, batch_seconds = _median_of_repeats(cached.score, [steer] * steers_at_once)
    round_.rates["cached"] = len(prompts) * points / (prefill_seconds + batch_seconds * points / steers_at_once)
    round_.answers["cached"] = probs[:, -1]
    round_.figures["cached: steers at once"] = steers_at_once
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
        steers_at_once = warm_up(contenders)
        sweeps = [last_token_sweep(contenders, seed, steers_at_once) for seed in range(args.rounds)]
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
