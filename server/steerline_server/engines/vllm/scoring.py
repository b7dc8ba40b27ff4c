"""Scores and captures as vLLM requests: one for each variant and each node of the tree of choices."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from steerline_server.engines.base import Item, Output, Read
from steerline_server.engines.choices import choice_tree
from steerline_server.engines.vllm.job import Capture, Job, Part, floats, pack_edits
from steerline_server.engines.vllm.link import Link


@dataclass(frozen=True)
class _Request:
    item: int
    variant: int
    ids: tuple[int, ...]
    job: Job
    choices: list[int]  # the choice that each of the job's scored tokens belongs to


async def run_items(link: Link, items: Sequence[Item], hidden: int) -> tuple[list[Output], float]:
    requests = list(_requests(items, hidden))
    async with link.tickets(len(requests)) as inboxes:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_run(link, *each)) for each in zip(requests, inboxes, strict=True)]
        await link.fetch()
    outputs = [Output(np.zeros((len(item.variants), len(item.choices))) if item.choices else None) for item in items]
    for request, parts in zip(requests, inboxes.values(), strict=True):
        item, output = items[request.item], outputs[request.item]
        if output.logprobs is not None:
            (scores,) = (part for part in parts if part.kind == "scores")
            output.logprobs[request.variant, request.choices] += floats(scores.data)
            if output.likeliest is None:
                output.likeliest = scores.columns[0]
        if item.read and request.job.capture:
            output.states = _states(item.read, [part for part in parts if part.kind == "states"], hidden)
    return outputs, sum(task.result() for task in tasks)


def _requests(items: Sequence[Item], hidden: int) -> Iterator[_Request]:
    for index, item in enumerate(items):
        tree, capture = choice_tree(item.choices), None
        if read := item.read:
            directions = None if read.directions is None else read.directions.tobytes()
            capture = Capture(list(read.layers), list(read.positions), read.pooled, directions)
        for number, variant in enumerate(item.variants):
            edits = pack_edits(variant, hidden)
            for node, path in enumerate(tree.paths):
                picks = {choice: token for choice, at, token in tree.picks if at == node}
                job = Job(len(item.context), edits, capture=None if path else capture, scored=list(picks.values()))
                yield _Request(index, number, item.context + path, job, list(picks))


async def _run(link: Link, request: _Request, ticket: int) -> int:
    """Returns how many tokens were computed."""
    capture = request.job.capture
    # A token that comes from the cache has no states. The last one never does come from there.
    uncached = capture is not None and capture.positions[0] < len(request.ids) - 1
    job = replace(request.job, ticket=ticket)
    stream = link.request(request.ids, job, max_tokens=1, temperature=0, skip_reading_prefix_cache=uncached)
    outputs = [output async for output in stream]
    return len(request.ids) - int(outputs[-1].num_cached_tokens)


def _states(read: Read, parts: list[Part], hidden: int) -> NDArray[np.float32]:
    width = hidden if read.directions is None else read.directions.shape[1]
    states = np.zeros((1 if read.pooled else len(read.positions), len(read.layers), width), np.float32)
    times_read = np.zeros((len(read.positions), len(read.layers)), int)
    for part in parts:
        places, values = slice(part.place, part.place + part.count), floats(part.data)
        times_read[places, part.columns] += 1
        if read.pooled:
            states[0, part.columns] += values.reshape(-1, width) / len(read.positions)
        else:
            states[places, part.columns] = values.reshape(part.count, -1, width)
    if (times_read != 1).any():
        raise RuntimeError("vLLM's workers did not report each state exactly once")
    return states
