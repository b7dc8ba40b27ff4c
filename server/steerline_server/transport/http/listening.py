"""uvicorn, on a port that we open, inside the server's own event loop."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from steerline_data.errors import SteerlineError
from steerline_server.settings import Settings
from steerline_server.transport.admission import Admission
from steerline_server.transport.http.routes import Routes
from steerline_server.transport.http.steering import Models


class _ServerWithoutSignals(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are for both transports, and transport/server.py has them


class HttpServer:
    def __init__(self, admission: Admission, settings: Settings, port: int) -> None:
        self.models = Models(settings.model, settings.presets)
        try:
            first_address = socket.getaddrinfo(settings.host, port, type=socket.SOCK_STREAM)[0]
            family, *_ = first_address
            self._socket = socket.create_server((settings.host, port), family=family)
        except OSError as error:
            raise SteerlineError(f"cannot use --http-port {port}: {error.strerror}") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which each connection inherits
        scheme = "https" if settings.tls_cert else "http"
        _, bound_port, *_ = self._socket.getsockname()
        self.url = f"{scheme}://{settings.bracketed_host}:{bound_port}/v1"
        config = uvicorn.Config(
            Routes(admission, settings, self.models).app,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than a client's own, or it might reuse a connection as we close it
            timeout_graceful_shutdown=1,
        )
        self._server = _ServerWithoutSignals(config)

    def start(self) -> None:
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._serving
