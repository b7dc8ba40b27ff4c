"""A gRPC call's way through admission, and the status that it ends with."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.rpc import code_pb2
from grpc_status import rpc_status

from steerline import wire
from steerline_server.calls.common import Backend
from steerline_server.scheduling.chunks import Usage
from steerline_server.transport.admission import Admission, Call, Limit, where_it_failed
from steerline_server.transport.grpc.errors import status_of

_LIMITS: dict[str, Limit | None] = {"Info": None, "Score": "queued_calls", "Tokenize": "queued_calls"}


@asynccontextmanager
async def admitted(
    admission: Admission, method: str, context: Any, weight: int = 1
) -> AsyncIterator[tuple[Backend, Usage]]:
    call = Call(method, context.peer(), _LIMITS.get(method, "streams"), weight)
    metadata = dict(context.invocation_metadata())
    # A timeout is rounded up on the wire, so the caller's own timer fires a moment before ours.
    deadline = time.monotonic() + 0.98 * (context.time_remaining() or float("inf")) - 0.1

    def left() -> str:
        return "DEADLINE_EXCEEDED" if time.monotonic() > deadline else "CANCELLED"

    with admission.tracking(call):
        try:
            yield await admission.admit(call, metadata, metadata.get(wire.FINGERPRINT)), call.usage
        except asyncio.CancelledError:
            call.outcome = left()
            raise
        except Exception as error:
            status = status_of(error)
            gone = context.done() or isinstance(error, grpc.aio.InternalError)  # as a write to such a caller raises
            call.outcome = left() if gone else code_pb2.Code.Name(status.code)
            if call.outcome == "INTERNAL":
                call.error = where_it_failed(error)
            await context.abort_with_status(rpc_status.to_status(status))
