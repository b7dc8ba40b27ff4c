"""What every call passes on its way in and out: the token, the queue's limit, its status, metrics and a log line."""

import asyncio
import hmac
import json
import sys
import time
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import grpc
from google.rpc import code_pb2
from grpc_status import rpc_status

from steerline import wire
from steerline_server import metrics
from steerline_server.calls.common import Backend
from steerline_server.limits import Busy
from steerline_server.rpc.errors import OtherModel, Stopping, Unauthenticated, status_of
from steerline_server.scheduler import Usage
from steerline_server.settings import Settings

_QUEUED = {"Score", "Tokenize"}  # the unary calls that take time


class Door:
    def __init__(self, settings: Settings) -> None:
        self.backend: asyncio.Future[Backend] = asyncio.get_running_loop().create_future()
        self._settings = settings
        self._open = True
        self._active = self._queued = 0
        self._idle = asyncio.Event()
        self._idle.set()
        metrics.ACTIVE.set_function(lambda: self._active)

    async def drain(self) -> None:
        """Turns new calls away, and waits for the accepted ones."""
        self._open = False
        await self._idle.wait()

    @asynccontextmanager
    async def call(self, method: str, context: Any) -> AsyncIterator[tuple[Backend, Usage]]:
        """Waits for the model to load."""
        began, usage = time.monotonic(), Usage()
        record = {"method": method, "peer": context.peer(), "outcome": "OK"}
        # A timeout is rounded up on the wire, so the caller's own timer fires a moment before ours.
        deadline = began + 0.98 * (context.time_remaining() or float("inf")) - 0.1

        def left() -> str:
            return "DEADLINE_EXCEEDED" if time.monotonic() > deadline else "CANCELLED"

        self._active += 1
        self._queued += method in _QUEUED
        self._idle.clear()
        try:
            yield await self._admit(method, dict(context.invocation_metadata())), usage
        except asyncio.CancelledError:
            record["outcome"] = left()
            raise
        except Exception as error:
            status = status_of(error)
            gone = context.done() or isinstance(error, grpc.aio.InternalError)  # as a write to such a caller raises
            record["outcome"] = left() if gone else code_pb2.Code.Name(status.code)
            if record["outcome"] == "INTERNAL":
                record["error"] = where_it_failed(error)
            await context.abort_with_status(rpc_status.to_status(status))
        finally:
            self._active -= 1
            self._queued -= method in _QUEUED
            if not self._active:
                self._idle.set()
            self._note(record, time.monotonic() - began, usage)

    async def _admit(self, method: str, metadata: dict[str, str]) -> Backend:
        if token := self._settings.token:
            scheme, _, given = metadata.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), token.encode()):
                problem = "the token is wrong" if given else "this server needs a token"
                raise Unauthenticated(f"{problem}; set STEERLINE_TOKEN, or send 'authorization: Bearer TOKEN'")
        if not self._open:
            raise Stopping("the server is stopping")
        if method in _QUEUED and self._queued > (limit := self._settings.limits.queued_calls):
            raise Busy(f"the server is busy with {limit} calls, which is its limit; try again shortly")
        backend = await asyncio.shield(self.backend)
        if metadata.get(wire.FINGERPRINT, backend.fingerprint) != backend.fingerprint:
            raise OtherModel(
                f"the server's model, revision, dtype or vectors changed during the job: it now has "
                f"{backend.model.model} in {backend.model.dtype}. Finished shards are kept"
            )
        return backend

    def _note(self, record: dict[str, Any], seconds: float, usage: Usage) -> None:
        metrics.REQUESTS.labels(record["method"], record["outcome"]).inc()
        metrics.LATENCY.labels(record["method"]).observe(seconds)
        if self._settings.log_calls or "error" in record:
            figures = {"seconds": seconds, **{name: getattr(usage, name) for name in wire.USAGE_FIELDS}}
            record |= {name: round(value, 4) for name, value in figures.items()}
            line = json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **record})
            with suppress(OSError):  # a full disk or a closed pipe under the log must not fail the call
                print(line, file=sys.stderr, flush=True)


def where_it_failed(error: BaseException) -> str:
    """The error's type and stack. Its message is left out, since it may quote a prompt."""
    frames = traceback.extract_tb(error.__traceback__)
    return f"{type(error).__name__} at " + " < ".join(f"{frame.filename}:{frame.lineno}" for frame in reversed(frames))
