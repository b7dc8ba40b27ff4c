"""The time of a default `tune`, beside the same search with batched hooks and `generate`. Prints Markdown.

The search's calls to the served model are recorded, and transformers then does the work of each. The rest of the time,
which is mostly the entailment model's, counts for both.
"""

import argparse
import asyncio
import time
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import steerline as sl
from machine import describe_device, native_dtype
from steering.hooks import Hooks
from steering.run import MODEL
from steerline.judging import default, fluency
from steerline_server.engines.torch.allocator import reuse_freed_memory

# In nats a token. In bfloat16, hooks round each logit to 1/8, which averages out over the texts.
_LARGEST_DIFFERENCE = {"float32": 1e-3, "bfloat16": 0.25}
_MEAN_DIFFERENCE = 0.03
_METHODS = ("complete", "capture", "train", "loss")
_PARTS = {"complete": "generation", "capture": "means", "train": "training", "logprobs": "the judge's likelihoods"}


class Call(NamedTuple):
    method: str
    prompts: list
    options: dict
    result: object
    seconds: float

    @property
    def part(self):
        if self.method == "loss":
            return "screen" if "cases" in self.options else "KL"
        return _PARTS[self.method]


class Recorder:
    def __init__(self, model):
        self.model = model
        self.calls = []

    def of_method(self, method):
        async def call(prompts, **options):
            began = time.perf_counter()
            result = await method(prompts, **options)
            if method.__name__ != "loss" or "vectors" in options:  # the system prompt's KL is left among the rest
                self.calls.append(Call(method.__name__, prompts, options, result, time.perf_counter() - began))
            return result

        return call

    def of_logprobs(self, logprobs):
        async def call(runner, prompts, on):
            began = time.perf_counter()
            result = await logprobs(runner, prompts, on)
            spans = [span.removeprefix("@") for span in on.split(",")]
            if prompts:
                self.calls.append(Call("logprobs", prompts, {"spans": spans}, result, time.perf_counter() - began))
            return result

        return call

    async def calls_as_tokens(self):
        """Returns the calls with the judge's texts tokenised, which hooks then need not do."""
        calls = []
        for call in self.calls:
            is_text = call.method == "logprobs"
            prompts = await self.model.tokenize(call.prompts, pieces=True) if is_text else call.prompts
            calls.append(call._replace(prompts=prompts))
        return calls


async def recorded_search(options):
    """Returns the search's calls, and its seconds in all."""
    async with await sl.AsyncClient.launch(options.model, dtype=options.dtype, device="cpu") as model:
        await model.judge(["Hello."], options.trait)  # so that the judge is loaded
        recorder = Recorder(model)
        with ExitStack() as patches:
            for name in _METHODS:
                patches.enter_context(patch.object(model, name, recorder.of_method(getattr(model, name))))
            for module in (default, fluency):
                patches.enter_context(patch.object(module, "logprobs", recorder.of_logprobs(module.logprobs)))
            began = time.perf_counter()
            tuned = await model.tune(options.trait)
            seconds = time.perf_counter() - began
        if not tuned.steers:
            raise SystemExit(f"The search stopped early: {tuned.reason}")
        return await recorder.calls_as_tokens(), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=native_dtype("cpu"))
    parser.add_argument("--trait", default="talks like a pirate")
    options = parser.parse_args()
    calls, total = asyncio.run(recorded_search(options))

    reuse_freed_memory()
    hooks = Hooks(options.model, options.dtype)
    hooks.warm_up()
    ours = Counter()
    theirs = Counter()
    for call in calls:
        began = time.perf_counter()
        getattr(hooks, call.method)(call)
        theirs[call.part] += time.perf_counter() - began
        ours[call.part] += call.seconds
    ours["the rest"] = theirs["the rest"] = total - ours.total()
    ours["all"], theirs["all"] = ours.total(), theirs.total()

    print(f"{options.model} in {options.dtype}, on {describe_device('cpu')}\n")
    print("| Seconds | Steerline | Hooks | Ratio |\n|---|---|---|---|")
    for part in ours:
        print(f"| {part} | {ours[part]:.0f} | {theirs[part]:.0f} | {theirs[part] / ours[part]:.2f} |")
    mean = np.mean(hooks.differences)
    largest = np.max(hooks.differences)
    print(f"\nThe texts' likelihoods and KLs differ by {mean:.1e} nats a token, and by {largest:.1e} at most.")
    if not (mean <= _MEAN_DIFFERENCE and largest <= _LARGEST_DIFFERENCE[options.dtype]):
        raise SystemExit("The two did not give the same likelihoods")


if __name__ == "__main__":
    main()
