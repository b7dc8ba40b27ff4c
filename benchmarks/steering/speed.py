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

import steerline as sl
from machine import describe_device, native_dtype
from steering.hooks import Hooks
from steering.run import MODEL
from steerline.judging import default, fluency
from steerline_server.engines.torch.allocator import reuse_freed_memory

_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.25}  # in nats. Hooks round each logit to 1/8 in bfloat16.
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
        """Records the judge's texts as tokens, which hooks then need not make."""

        async def call(runner, prompts, on):
            began = time.perf_counter()
            result = await logprobs(runner, prompts, on)
            seconds = time.perf_counter() - began
            tokens = await self.model.tokenize(prompts, pieces=True)
            spans = [span.removeprefix("@") for span in on.split(",")]
            self.calls.append(Call("logprobs", tokens, {"spans": spans}, result, seconds))
            return result

        return call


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
            await model.tune(options.trait)
            return recorder.calls, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=native_dtype("cpu"))
    parser.add_argument("--trait", default="talks like a pirate")
    options = parser.parse_args()
    calls, total = asyncio.run(recorded_search(options))

    reuse_freed_memory()
    hooks = Hooks(options.model, options.dtype)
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
    print(f"\nThe two differ by at most {hooks.difference:.1e} nats a token, in a text's mean.")
    if hooks.difference > _TOLERANCES[options.dtype]:
        raise SystemExit("The two did not give the same likelihoods")


if __name__ == "__main__":
    main()
