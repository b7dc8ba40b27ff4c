"""The vLLM engine's code for each type of readout: what it adds to an item's requests, and how it reads the replies."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from vllm.outputs import RequestOutput

from steerline_server.engines.items import Item
from steerline_server.engines.readouts.base import Readout, Result
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.readouts.own_tokens import OwnTokens, TokenLogprobs
from steerline_server.engines.readouts.states import Projections, States, StateValues
from steerline_server.engines.tokens import Ids
from steerline_server.engines.vllm.payloads import Instructions, PackedCapture, WorkerReport, floats


@dataclass(frozen=True)
class NodeRequest:
    """An item's tokens under one case, followed by the path to one node of its tree of continuations."""

    case: int
    path: Ids
    tokens: Ids
    instructions: Instructions
    prompt_logprobs: int | None = None  # vLLM's setting of that name
    needs_every_token: bool = False  # a token from vLLM's prefix cache has no states and no logprob


class NodeReply(NamedTuple):
    request: NodeRequest
    output: RequestOutput
    reports: list[WorkerReport]  # what the workers read


class VllmReader(Protocol):
    """Computes one readout of one item."""

    def ask(self, request: NodeRequest) -> NodeRequest:
        """Returns the request, with whatever this readout needs from it."""
        ...

    def result(self, replies: Sequence[NodeReply]) -> Result:
        """Returns the result from the replies to all of the item's requests, which are in the order of its cases."""
        ...


class _ChoicesReader:
    def __init__(self, item: Item, readout: Choices) -> None:
        self._shape = (len(item.cases), len(readout.tokens))
        # For each path: the choices that start with it, and the token that each has next.
        self._next_tokens: dict[Ids, dict[int, int]] = defaultdict(dict)
        for number, choice in enumerate(readout.tokens):
            for depth, token in enumerate(choice):
                self._next_tokens[choice[:depth]][number] = token

    def ask(self, request: NodeRequest) -> NodeRequest:
        scored = list(self._next_tokens[request.path].values())
        return replace(request, instructions=replace(request.instructions, scored=scored))

    def result(self, replies: Sequence[NodeReply]) -> ChoiceLogprobs:
        logprobs = np.zeros(self._shape)
        top_tokens = []
        for reply in replies:
            [scores] = [report for report in reply.reports if report.kind == "scores"]
            choices = list(self._next_tokens[reply.request.path])
            logprobs[reply.request.case, choices] += floats(scores.data)
            top_tokens.append(scores.columns[0])
        return ChoiceLogprobs(logprobs, kl=None, top_token=top_tokens[0])


class _OwnTokensReader:
    def __init__(self, item: Item, readout: OwnTokens) -> None:
        self._item = item
        self._readout = readout

    def ask(self, request: NodeRequest) -> NodeRequest:
        if request.path:
            return request
        return replace(request, prompt_logprobs=self._readout.top, needs_every_token=True)

    def result(self, replies: Sequence[NodeReply]) -> TokenLogprobs:
        top = self._readout.top
        shape = (len(self._item.cases), len(self._readout.positions))
        result = TokenLogprobs(
            logprobs=np.zeros(shape),
            kl=None,
            greedy=np.zeros(shape, bool),
            top_ids=np.zeros((*shape, top), np.int64),
            top_logprobs=np.zeros((*shape, top)),
        )
        for reply in replies:
            if reply.request.path:
                continue
            case = reply.request.case
            for column, position in enumerate(self._readout.positions):
                candidates = reply.output.prompt_logprobs[position]  # by id: the top tokens, and the item's own
                actual = candidates[self._item.tokens[position]]
                result.logprobs[case, column] = actual.logprob
                result.greedy[case, column] = actual.rank == 1
                ranked = sorted(candidates, key=lambda token: -candidates[token].logprob)
                for rank, token in enumerate(ranked[:top]):
                    result.top_ids[case, column, rank] = token
                    result.top_logprobs[case, column, rank] = candidates[token].logprob
        return result


class _StatesReader:
    def __init__(self, item: Item, readout: States) -> None:
        self._readout = readout

    def ask(self, request: NodeRequest) -> NodeRequest:
        if request.path:
            return request
        readout = self._readout
        directions = readout.view.directions.tobytes() if isinstance(readout.view, Projections) else None
        layers = [site.layer for site in readout.sites]
        capture = PackedCapture(layers, list(readout.positions), readout.pooled, directions)
        instructions = replace(request.instructions, capture=capture)
        reads_before_the_last = readout.positions[0] < len(request.tokens) - 1  # the last is never taken from the cache
        needs_every_token = request.needs_every_token or reads_before_the_last
        return replace(request, instructions=instructions, needs_every_token=needs_every_token)

    def result(self, replies: Sequence[NodeReply]) -> StateValues:
        readout = self._readout
        width = readout.view.width
        length = 1 if readout.pooled else len(readout.positions)
        states = np.zeros((length, len(readout.sites), width), np.float32)
        times_read = np.zeros((len(readout.positions), len(readout.sites)), int)
        for report in replies[0].reports:  # of the only case, and the empty path
            if report.kind != "states":
                continue
            indices = slice(report.start, report.start + report.count)
            times_read[indices, report.columns] += 1
            values = floats(report.data)
            if readout.pooled:
                states[0, report.columns] += values.reshape(-1, width) / len(readout.positions)
            else:
                states[indices, report.columns] = values.reshape(report.count, -1, width)
        if (times_read != 1).any():
            raise RuntimeError("vLLM's workers did not report each state exactly once")
        return StateValues(states, readout.view)


# Each reader takes the item, and a readout of the type that it stands under.
READERS: dict[type[Readout], Callable[[Item, Any], VllmReader]] = {
    Choices: _ChoicesReader,
    OwnTokens: _OwnTokensReader,
    States: _StatesReader,
}
