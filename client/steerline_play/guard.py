"""What stands before every request and the websocket: the Host, the Origin, the token, and a body's size."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from steerline_play.work import uploads

_COOKIE = "steerline_token"
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_LONGEST_BODY = uploads.MOST_BYTES + 2**16  # a form puts some headers around its file
_HEADERS = {
    # NiceGUI's page has inline scripts, and Vue compiles its templates. Nothing may come from another host.
    "Content-Security-Policy": (
        "default-src 'self'; script-src 'self' 'unsafe-inline' 'unsafe-eval'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Access:
    """Who may use the page.

    A browser sends a host's cookies to all of its ports. So the page lies at a `path` that nobody can guess, and its
    cookie goes only there: another server on this machine never sees the token.
    """

    hosts: Collection[str] = ()  # names for the Host header, beside loopback's and the address that was called
    token: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    path: str = field(default_factory=lambda: f"/{secrets.token_hex(8)}")


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = HTTPConnection(scope)
        answer: ASGIApp
        if refusal := self._refusal(request):
            answer = WebSocketClose() if scope["type"] == "websocket" else refusal
        elif scope["type"] == "http" and scope["path"] == "/":
            answer = self._entrance()
        else:
            answer = self.app
        await answer(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        host = request.headers.get("host", "")
        if not self._is_ours(host, request):
            return PlainTextResponse("This Host is refused. To use another name, give --allow-host NAME.", 403)
        if request.headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return PlainTextResponse("A request from another site's page is refused.", 403)
        offered = [request.query_params.get("token", ""), request.cookies.get(_COOKIE, "")]
        if not any(secrets.compare_digest(token.encode(), self.access.token.encode()) for token in offered):
            return PlainTextResponse("Open the address that `steerline play` printed, with its token.", 403)
        if "transfer-encoding" in request.headers:
            return PlainTextResponse("A body must state its length.", 411)
        if int(request.headers.get("content-length", 0)) > _LONGEST_BODY:
            return PlainTextResponse(uploads.TOO_LARGE, 413)
        return None

    def _is_ours(self, host: str, request: HTTPConnection) -> bool:
        """Any port will do, since a tunnel may have its own. A name is what a page elsewhere could point at us."""
        name, _, port = host.rpartition(":")
        if not port.isdecimal():
            name = host
        called_address, _ = request.scope["server"]
        names = [*_LOOPBACK_NAMES, in_a_url(called_address), *self.access.hosts]
        return name.lower() in map(str.lower, names)

    def _entrance(self) -> Response:
        """Moves the token from the address into a cookie."""
        response = RedirectResponse(f"{self.access.path}/", 303)
        response.set_cookie(_COOKIE, self.access.token, path=self.access.path, httponly=True, samesite="lax")
        return response


def in_a_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
