"""A batch of items as vLLM requests: one for each case and each node of an item's tree of continuations."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from steerline_server.engines.base import ModelInfo
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.engines.readouts.base import Readout
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.direction_lens import DirectionLens
from steerline_server.engines.readouts.own_tokens import OwnTokens
from steerline_server.engines.readouts.states import States
from steerline_server.engines.vllm.client.engine_client import EngineClient
from steerline_server.engines.vllm.client.readouts.choices import ChoicesReader
from steerline_server.engines.vllm.client.readouts.own_tokens import OwnTokensReader, PromptLogprobsReader
from steerline_server.engines.vllm.client.readouts.reader import NodeReply, NodeRequest, ServedModel, VllmReader
from steerline_server.engines.vllm.client.readouts.states import DirectionLensReader, StatesReader
from steerline_server.engines.vllm.client.remote_head import RemoteHead
from steerline_server.engines.vllm.packing import CasePacker

_FETCH_SECONDS = 0.25  # between two fetches of what the workers have read, while a batch runs


class _RunningItem:
    def __init__(self, item: Item, packer: CasePacker, model: ServedModel) -> None:
        reader_types = _reader_types(model.info)
        self._readers = [reader_types[type(readout)](item, readout, model) for readout in item.readouts]
        self.replies = [NodeReply(request) for request in self._requests(item, packer)]

    async def digest(self) -> None:
        for reader in self._readers:
            await reader.digest(self.replies)

    async def output(self) -> Output:
        results = [await reader.result(self.replies) for reader in self._readers]
        return Output(tuple(results))

    def _requests(self, item: Item, packer: CasePacker) -> Iterator[NodeRequest]:
        if not item.tokens:  # it needs only the head
            return
        for case_number, case in enumerate(item.cases):
            instructions = packer.instructions(case, len(item.tokens))
            for path in item.tree.paths:
                request = NodeRequest(case_number, path, item.tokens + path, instructions)
                for reader in self._readers:
                    request = reader.ask(request)
                yield request


def _reader_types(model: ModelInfo) -> dict[type[Readout], type[VllmReader[Any]]]:
    return {
        Choices: ChoicesReader,
        OwnTokens: OwnTokensReader if "kl" in model.readouts else PromptLogprobsReader,
        States: StatesReader,
        DirectionLens: DirectionLensReader,
    }


async def run_items(client: EngineClient, items: Sequence[Item], packer: CasePacker, info: ModelInfo) -> BatchOutput:
    model = ServedModel(info, RemoteHead(client, info.hidden))
    running = [_RunningItem(item, packer, model) for item in items]
    replies = [reply for item in running for reply in item.replies]
    async with client.tickets([reply.reports for reply in replies]) as tickets, asyncio.TaskGroup() as group:
        unfinished = set()
        for reply, ticket in zip(replies, tickets, strict=True):
            unfinished.add(group.create_task(_run(client, reply, ticket)))
        while unfinished:
            _, unfinished = await asyncio.wait(unfinished, timeout=_FETCH_SECONDS)
            await client.fetch()
            await asyncio.gather(*(item.digest() for item in running))
    outputs = await asyncio.gather(*(item.output() for item in running))
    computed_tokens = sum(len(reply.request.tokens) - reply.output.num_cached_tokens for reply in replies)
    return BatchOutput(outputs, computed_tokens)


async def _run(client: EngineClient, reply: NodeReply, ticket: int) -> None:
    request = reply.request
    stream = client.request(
        request.tokens,
        replace(request.instructions, ticket=ticket),
        max_tokens=1,
        temperature=0,
        prompt_logprobs=request.prompt_logprobs,
        skip_reading_prefix_cache=request.needs_every_token,
    )
    async for output in stream:
        reply.output = output
