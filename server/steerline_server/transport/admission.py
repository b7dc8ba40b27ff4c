"""What every call passes on its way in and out, on any transport: the token, the limits, metrics and a log line."""

import asyncio
import hmac
import json
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from steerline_data.errors import SteerlineError
from steerline_server import metrics
from steerline_server.calls.common import Backend
from steerline_server.limits import Busy
from steerline_server.scheduling.chunks import Usage
from steerline_server.settings import Settings

Limit = Literal["queued_calls", "streams"]


class Unauthenticated(SteerlineError):
    """The call lacks the server's token."""


class OtherModel(SteerlineError):
    """The call is meant for a server with another fingerprint."""


class Stopping(SteerlineError):
    """The server takes no new calls."""


@dataclass
class Call:
    """A call, as the limits, the metrics and the log see it. The transport fills in how it ended."""

    method: str
    peer: str
    limit: Limit | None  # that it counts against
    weight: int = 1  # how many calls it counts as
    usage: Usage = field(default_factory=Usage)
    outcome: str = "OK"
    error: str = ""  # where an unexpected failure happened


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.backend: asyncio.Future[Backend] = asyncio.get_running_loop().create_future()
        self._settings = settings
        self._open = True
        self._active: Counter[Limit | None] = Counter()
        self._idle = asyncio.Event()
        self._idle.set()
        # The metrics' thread calls this, so it sums a copy.
        metrics.ACTIVE.set_function(lambda: sum(list(self._active.values())))

    @property
    def serving(self) -> bool:
        return self._open and self.backend.done()

    async def drain(self) -> None:
        """Turns new calls away, and waits for the accepted ones."""
        self._open = False
        await self._idle.wait()

    @contextmanager
    def tracking(self, call: Call) -> Iterator[None]:
        """Counts the call as active for the length of the block, and then records it."""
        began = time.monotonic()
        if call.limit and call.weight > getattr(self._settings.limits, call.limit):
            call.weight = 1  # it can never fit, and is about to be told so
        self._active[call.limit] += call.weight
        self._idle.clear()
        try:
            yield
        finally:
            self._active[call.limit] -= call.weight
            if not self._active.total():
                self._idle.set()
            self._record(call, time.monotonic() - began)

    async def admit(self, call: Call, headers: Mapping[str, str], fingerprint: str | None) -> Backend:
        """Returns the backend once the model has loaded, or refuses the call, which must be inside `tracking`."""
        self._check_token(headers)
        if not self._open:
            raise Stopping("the server is stopping")
        self._check_not_busy(call)
        backend = await asyncio.shield(self.backend)
        if fingerprint not in (None, backend.fingerprint):
            raise OtherModel(
                f"the server's model, revision, dtype, engine or vectors changed during the job: it now has "
                f"{backend.model.model} in {backend.model.dtype} on {backend.model.engine}. Finished shards are kept"
            )
        return backend

    def _check_token(self, headers: Mapping[str, str]) -> None:
        token = self._settings.token
        if not token:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), token.encode()):
            problem = "the token is wrong" if given else "this server needs a token"
            raise Unauthenticated(f"{problem}; set STEERLINE_TOKEN, or send 'authorization: Bearer TOKEN'")

    def _check_not_busy(self, call: Call) -> None:
        if call.limit is None:
            return
        most = getattr(self._settings.limits, call.limit)
        if self._active[call.limit] > most:  # which counts this call already
            raise Busy(f"the server is busy with {most} calls, which is its limit of {call.limit}; try again shortly")

    def _record(self, call: Call, seconds: float) -> None:
        metrics.REQUESTS.labels(call.method, call.outcome).inc()
        metrics.LATENCY.labels(call.method).observe(seconds)
        if self._settings.log_calls or call.error:
            with suppress(OSError):  # a full disk or a closed pipe under the log must not fail the call
                print(_log_line(call, seconds), file=sys.stderr, flush=True)


def _log_line(call: Call, seconds: float) -> str:
    record: dict[str, str | float] = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "method": call.method,
        "peer": call.peer,
        "outcome": call.outcome,
    }
    if call.error:
        record["error"] = call.error
    figures = {"seconds": seconds, **call.usage.figures()._asdict()}
    for name, value in figures.items():
        record[name] = round(value, 4)
    return json.dumps(record)


def where_it_failed(error: BaseException) -> str:
    """Returns the error's type and stack. Its message is left out, since it may quote a prompt."""
    frames = traceback.extract_tb(error.__traceback__)
    stack = " < ".join(f"{frame.filename}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__} at {stack}"
