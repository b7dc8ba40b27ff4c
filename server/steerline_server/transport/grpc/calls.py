"""A gRPC call's way through admission, and the status that it ends with."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, NoReturn, Protocol

import grpc
from google.protobuf.message import Message
from google.rpc import code_pb2
from grpc_status import rpc_status

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.specs import Spec
from steerline_server.calls.common import Backend, Request
from steerline_server.scheduling.chunks import Usage
from steerline_server.transport.admission import Admission, Call, Limit, where_it_failed
from steerline_server.transport.grpc.errors import status_of
from steerline_server.transport.grpc.requests import read_request

# The limit that a method counts against, where that is not "streams".
_LIMITS: dict[str, Limit | None] = {
    "Info": None,
    "Score": "queued_calls",
    "Tokenize": "queued_calls",
    "Entail": "queued_calls",
}
# A timeout is rounded up on the wire, so the caller's own timer fires before ours: by up to this share, and seconds.
_EARLY_SHARE = 0.02
_EARLY_SECONDS = 0.1


class Context(Protocol):
    """What we use of the context that grpc.aio gives a method."""

    def peer(self) -> str: ...
    def invocation_metadata(self) -> Iterable[tuple[str, str]]: ...
    def time_remaining(self) -> float | None: ...
    def done(self) -> bool: ...
    def add_done_callback(self, callback: Callable[["Context"], None]) -> None: ...
    async def write(self, message: Message) -> None: ...
    async def abort_with_status(self, status: grpc.Status) -> NoReturn: ...


class AdmittedCall(NamedTuple):
    backend: Backend
    usage: Usage
    context: Context

    def request(
        self, spec: Spec, prompts: Sequence[pb.Prompt], first_row: int = 0, vector_sets: Sequence[str] = ()
    ) -> Request:
        """Returns what goes with the spec to `calls/`."""
        ended = threading.Event()
        self.context.add_done_callback(lambda _: ended.set())
        return read_request(self.backend, spec, prompts, first_row, vector_sets, ended)


@asynccontextmanager
async def admitted(admission: Admission, method: str, context: Context, weight: int = 1) -> AsyncIterator[AdmittedCall]:
    """Admits a call that counts as `weight` calls, and turns any error in the block into the call's status."""
    call = Call(method, context.peer(), _LIMITS.get(method, "streams"), weight)
    metadata = dict(context.invocation_metadata())
    timeout = context.time_remaining() or math.inf
    deadline = time.monotonic() + (1 - _EARLY_SHARE) * timeout - _EARLY_SECONDS

    def why_the_caller_left() -> str:
        return "DEADLINE_EXCEEDED" if time.monotonic() > deadline else "CANCELLED"

    with admission.tracking(call):
        try:
            backend = await admission.admit(call, metadata, metadata.get(wire.FINGERPRINT))
            yield AdmittedCall(backend, call.usage, context)
        except asyncio.CancelledError:
            call.outcome = why_the_caller_left()
            raise
        except Exception as error:
            status = status_of(error)
            # A write to a caller who has left raises InternalError.
            has_left = context.done() or isinstance(error, grpc.aio.InternalError)
            call.outcome = why_the_caller_left() if has_left else code_pb2.Code.Name(status.code)
            if call.outcome == "INTERNAL":
                call.error = where_it_failed(error)
            await context.abort_with_status(rpc_status.to_status(status))
