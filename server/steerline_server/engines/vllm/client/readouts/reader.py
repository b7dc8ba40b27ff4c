"""What the readers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from vllm.outputs import RequestOutput

from steerline_server.engines.base import ModelInfo
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.base import Readout, Result
from steerline_server.engines.tokens import Ids
from steerline_server.engines.vllm.client.remote_head import RemoteHead
from steerline_server.engines.vllm.payloads import CaptureKind, Instructions, PackedCapture, WorkerReport

R = TypeVar("R", bound=Readout)


@dataclass(frozen=True)
class NodeRequest:
    """An item's tokens under one case, followed by the path to one node of its tree of continuations."""

    case: int
    path: Ids
    tokens: Ids
    instructions: Instructions
    prompt_logprobs: int | None = None  # vLLM's setting of that name
    needs_every_token: bool = False  # a token from vLLM's prefix cache has no states and no logprob

    def capturing(self, kind: CaptureKind, capture: PackedCapture) -> "NodeRequest":
        assert kind not in self.instructions.captures
        instructions = replace(self.instructions, captures={**self.instructions.captures, kind: capture})
        reads_before_the_last = capture.positions[0] < len(self.tokens) - 1  # the last is never taken from the cache
        needs_every_token = self.needs_every_token or reads_before_the_last
        return replace(self, instructions=instructions, needs_every_token=needs_every_token)


@dataclass
class NodeReply:
    """Is filled in while its request runs."""

    request: NodeRequest
    reports: list[WorkerReport] = field(default_factory=list)  # what the workers have read
    output: RequestOutput = None

    def take_reports(self, kind: CaptureKind) -> list[WorkerReport]:
        """Returns those of one kind that have come, and forgets them."""
        taken = [report for report in self.reports if report.kind == kind]
        self.reports[:] = [report for report in self.reports if report.kind != kind]
        return taken


class ServedModel(NamedTuple):
    info: ModelInfo
    head: RemoteHead


class VllmReader(ABC, Generic[R]):
    """Computes one readout of one item. `replies` are to all of the item's requests, in the order of its cases."""

    def __init__(self, item: Item, readout: R, model: ServedModel) -> None:
        self.item = item
        self.readout = readout
        self.model = model

    def ask(self, request: NodeRequest) -> NodeRequest:
        """Returns the request, with whatever this readout needs from it."""
        return request

    async def digest(self, replies: Sequence[NodeReply]) -> None:
        """May use up the reports that have come so far, if they are too large to keep until the last."""
        return

    @abstractmethod
    async def result(self, replies: Sequence[NodeReply]) -> Result: ...
