"""The way back to one request's client, and how long that client has kept its reply waiting."""

import asyncio
import time

from starlette.types import Message, Send

_BYTES_AT_ONCE = 1 << 16


class ClientConnection:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._earlier_waits = 0.0  # in seconds
        self._waiting_since: float | None = None
        self.hung_up = asyncio.Event()  # setting it ends the request, as if its client had gone

    def stalled_seconds(self) -> float:
        """Returns how long the reply has waited for its client in all, or 0 if it is not waiting now."""
        if self._waiting_since is None:
            return 0
        return self._earlier_waits + time.monotonic() - self._waiting_since

    async def start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._timed({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, last: bool) -> None:
        """Sends in parts, so that the call stays open, and counted, for as long as a slow client has not taken it."""
        for start in range(0, len(data), _BYTES_AT_ONCE):
            if start:
                await asyncio.sleep(0)  # a send to a client that has gone returns at once, and lets nothing else run
            stop = start + _BYTES_AT_ONCE
            more = stop < len(data) or not last
            await self._timed({"type": "http.response.body", "body": data[start:stop], "more_body": more})

    async def _timed(self, message: Message) -> None:
        began = time.monotonic()
        self._waiting_since = began
        try:
            await self._send(message)
        finally:
            self._waiting_since = None
            self._earlier_waits += time.monotonic() - began
