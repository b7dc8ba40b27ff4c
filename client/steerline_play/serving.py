"""Running the page's web server."""

import socket
from collections.abc import Callable, Sequence
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from nicegui import ui

import steerline as sl
from steerline_play.guard import Access, Guard, in_a_url
from steerline_play.page.frame import add_page
from steerline_play.work.folder import Folder
from steerline_play.work.jobs import warnings_to_their_jobs
from steerline_play.work.model import ModelLocation, open_model
from steerline_play.work.tab import Tabs

_FAVICON = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16"><path d="M2 13Q9 13 14 3" fill="none" '
_FAVICON += 'stroke="#2f63c9" stroke-width="3" stroke-linecap="round"/></svg>'
_RECONNECT_SECONDS = 30  # for which a page whose connection drops is kept, and then it loads again
_CLOSING_SECONDS = 2


async def serve(
    location: ModelLocation, host: str, port: int, allowed_hosts: Sequence[str], on_ready: Callable[[str], object]
) -> None:
    """Serves the page on the current folder until it is interrupted. `on_ready` gets its address and token."""
    with _listen(host, port) as listener:  # before the model loads, so that a port that is taken is reported at once
        async with open_model(location) as model:
            tabs = Tabs(model, Folder(Path.cwd()))
            access = Access(hosts=[in_a_url(host), *allowed_hosts])
            config = uvicorn.Config(
                Guard(_app(tabs, access), access),
                log_level="warning",  # a line for each request would have the token
                proxy_headers=False,
                timeout_graceful_shutdown=_CLOSING_SECONDS,
            )
            on_ready(_address(listener, access))
            try:
                with warnings_to_their_jobs():
                    await uvicorn.Server(config).serve([listener])
            finally:
                tabs.stop()


def _app(tabs: Tabs, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)
    add_page(tabs)
    ui.run_with(
        app,
        mount_path=access.path,
        title="Steerline",
        favicon=_FAVICON,
        language="en-US",
        dark=None,
        tailwind=False,
        reconnect_timeout=_RECONNECT_SECONDS,
        show_welcome_message=False,
    )
    return app


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise sl.SteerlineError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own
    return listener


def _address(listener: socket.socket, access: Access) -> str:
    host, port, *_ = listener.getsockname()
    reachable_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{in_a_url(reachable_host)}:{port}/?token={access.token}"
