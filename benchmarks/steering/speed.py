"""The time of a default `tune`, beside the same search with batched hooks and `generate`. Prints Markdown.

The search's calls are recorded, and transformers then does the work of each. The judge's time counts for both.
"""

import argparse
import asyncio
import time
from collections import Counter
from typing import NamedTuple

import steerline as sl
from steering.hooks import Hooks
from steering.run import MODEL

_RECORDED = ("complete", "capture", "train", "loss")


class Call(NamedTuple):
    method: str
    prompts: list
    options: dict
    result: object
    seconds: float


def recording(method, calls):
    async def call(prompts, **options):
        began = time.perf_counter()
        result = await method(prompts, **options)
        if method.__name__ != "loss" or "vectors" in options:  # the system prompt's KL is left among the rest
            calls.append(Call(method.__name__, prompts, options, result, time.perf_counter() - began))
        return result

    return call


async def recorded_search(model_name, trait):
    """Returns the search's calls, and its seconds in all."""
    calls = []
    async with await sl.AsyncClient.launch(model_name) as model:
        await model.judge(["Hello."], trait)  # so that the judge is loaded
        for name in _RECORDED:
            setattr(model, name, recording(getattr(model, name), calls))
        began = time.perf_counter()
        await model.tune(trait)
        return calls, time.perf_counter() - began


def part_of(call):
    if call.method == "loss":
        return "screen" if "cases" in call.options else "KL"
    return {"complete": "generation", "capture": "means", "train": "training"}[call.method]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--trait", default="talks like a pirate")
    options = parser.parse_args()
    calls, total = asyncio.run(recorded_search(options.model, options.trait))

    hooks = Hooks(options.model)
    ours = Counter()
    theirs = Counter()
    for call in calls:
        began = time.perf_counter()
        getattr(hooks, call.method)(call)
        theirs[part_of(call)] += time.perf_counter() - began
        ours[part_of(call)] += call.seconds
    ours["judging, and the rest"] = theirs["judging, and the rest"] = total - ours.total()
    ours["all"], theirs["all"] = ours.total(), theirs.total()

    print("| Seconds | Steerline | Hooks | Ratio |\n|---|---|---|---|")
    for part in ours:
        print(f"| {part} | {ours[part]:.0f} | {theirs[part]:.0f} | {theirs[part] / ours[part]:.2f} |")


if __name__ == "__main__":
    main()
