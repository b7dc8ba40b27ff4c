"""One request's way through admission, until its reply has been sent or its client has gone."""

import asyncio
import json
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from steerline_server.calls.common import Backend
from steerline_server.scheduling.chunks import Usage
from steerline_server.settings import Settings
from steerline_server.transport.admission import Admission, Call, Limit, where_it_failed
from steerline_server.transport.http.connection import ClientConnection
from steerline_server.transport.http.errors import body_of, status_of
from steerline_server.transport.http.guards import check_host, read_body
from steerline_server.transport.outcomes import outcome_of

# A request with one of these is refused before its body has been read, and the rest is not read either.
_CLOSING_STATUSES = (
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
)


@dataclass
class Exchange:
    """An admitted request, and the way to answer it."""

    backend: Backend
    usage: Usage
    body: bytes
    path_params: Mapping[str, str]
    connection: ClientConnection
    ended: threading.Event = field(default_factory=threading.Event)  # tells work in a thread to stop
    streaming: bool = False

    async def reply(self, content: object) -> None:
        await send_json(self.connection, HTTPStatus.OK, content)

    async def stream(self, chunks: AsyncGenerator[object]) -> None:
        """Sends the chunks as server-sent events. The status waits for the first, so an early failure gets its own."""
        async with aclosing(chunks):
            async for chunk in chunks:
                if not self.streaming:
                    headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
                    await self.connection.start(HTTPStatus.OK, headers)
                    self.streaming = True
                await self.event(chunk)
        await self.end()

    async def event(self, chunk: object) -> None:
        data = b"data: %b\n\n" % json.dumps(chunk, allow_nan=False).encode()
        await self.connection.write(data, last=False)

    async def end(self) -> None:
        await self.connection.write(b"data: [DONE]\n\n", last=True)


@dataclass(frozen=True)
class Endpoint:
    """The ASGI application of one route."""

    admission: Admission
    settings: Settings
    route: str  # which names the call in the metrics, where each path would be a series of its own
    handle: Callable[[Exchange], Awaitable[None]]
    limit: Limit | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        exchange = None
        connection = ClientConnection(send)
        host, port = request.client or ("", "")
        call = Call(self.route, f"{host}:{port}", self.limit)
        with self.admission.tracking(call):
            try:
                check_host(request, self.settings)
                backend = await self.admission.admit(call, request.headers, fingerprint=None)
                body = await read_body(request) if request.method == "POST" else b""
                exchange = Exchange(backend, call.usage, body, request.path_params, connection)
                await _while_connected(self.handle, exchange, receive)
            except ClientDisconnect:
                call.outcome = "CANCELLED"
            except asyncio.CancelledError:
                call.outcome = "CANCELLED"
                raise
            except Exception as error:
                call.outcome = outcome_of(error)
                if call.outcome == "INTERNAL":
                    call.error = where_it_failed(error)
                if exchange and exchange.streaming:
                    await exchange.event(body_of(error))
                    await exchange.end()
                else:
                    await send_json(connection, status_of(error), body_of(error))


async def send_json(connection: ClientConnection, status: int, content: object) -> None:
    body = json.dumps(content, allow_nan=False).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if status in _CLOSING_STATUSES:
        headers.append((b"connection", b"close"))
    await connection.start(status, headers)
    await connection.write(body, last=True)


async def _while_connected(handle: Callable[[Exchange], Awaitable[None]], exchange: Exchange, receive: Receive) -> None:
    """Runs `handle`. If the client goes or is cut off first, cancels it and raises ClientDisconnect."""

    async def client_gone() -> None:
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                return

    work = asyncio.ensure_future(handle(exchange))
    tasks = [work, asyncio.create_task(client_gone()), asyncio.create_task(exchange.connection.hung_up.wait())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
        work.result()
    finally:
        exchange.ended.set()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
