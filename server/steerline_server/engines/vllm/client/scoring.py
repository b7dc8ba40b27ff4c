"""A batch of items as vLLM requests: one for each case and each node of an item's tree of continuations."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.engines.vllm.client.engine_client import EngineClient
from steerline_server.engines.vllm.client.readouts import READERS, NodeReply, NodeRequest, VllmReader
from steerline_server.engines.vllm.payloads import Instructions, WorkerReport, pack_edits


async def run_items(client: EngineClient, items: Sequence[Item], hidden: int) -> BatchOutput:
    readers = [[READERS[type(readout)](item, readout) for readout in item.readouts] for item in items]
    requests = [list(_requests(item, item_readers, hidden)) for item, item_readers in zip(items, readers, strict=True)]
    replies = iter(await _run_all(client, list(chain.from_iterable(requests))))
    outputs = []
    computed_tokens = 0
    for item_readers, item_requests in zip(readers, requests, strict=True):
        item_replies = [next(replies) for _ in item_requests]
        outputs.append(Output(tuple(reader.result(item_replies) for reader in item_readers)))
        for reply in item_replies:
            computed_tokens += len(reply.request.tokens) - reply.output.num_cached_tokens
    return BatchOutput(outputs, computed_tokens)


def _requests(item: Item, readers: Sequence[VllmReader], hidden: int) -> Iterator[NodeRequest]:
    for case_number, case in enumerate(item.cases):
        instructions = Instructions(len(item.tokens), pack_edits(case, hidden))
        for path in item.tree.paths:
            request = NodeRequest(case_number, path, item.tokens + path, instructions)
            for reader in readers:
                request = reader.ask(request)
            yield request


async def _run_all(client: EngineClient, requests: Sequence[NodeRequest]) -> list[NodeReply]:
    async with client.tickets(len(requests)) as inboxes:
        tasks = []
        async with asyncio.TaskGroup() as group:
            for request, (ticket, inbox) in zip(requests, inboxes.items(), strict=True):
                tasks.append(group.create_task(_run(client, request, ticket, inbox)))
        await client.fetch()  # which fills the inboxes
    return [task.result() for task in tasks]


async def _run(client: EngineClient, request: NodeRequest, ticket: int, inbox: list[WorkerReport]) -> NodeReply:
    stream = client.request(
        request.tokens,
        replace(request.instructions, ticket=ticket),
        max_tokens=1,
        temperature=0,
        prompt_logprobs=request.prompt_logprobs,
        skip_reading_prefix_cache=request.needs_every_token,
    )
    outputs = [output async for output in stream]
    return NodeReply(request, outputs[-1], inbox)
