"""What keeps a web page from driving the server, and a large body from being read."""

import ipaddress
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.requests import Request

from steerline_data.errors import SteerlineError
from steerline_server.settings import Settings

BODY_BYTES = 4 << 20  # as for a gRPC message


class Refused(SteerlineError):
    """The request is turned away with a status of its own, before its body has been parsed."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_host(request: Request, settings: Settings) -> None:
    """Refuses a request that reached an open server on loopback by another name.

    A page can point a name of its own at this machine, and the browser then takes us for that page's origin.
    """
    if settings.token:  # which a page cannot know
        return
    if settings.allow_unauthenticated and not settings.on_loopback:  # the server is meant to be reached by any name
        return
    with suppress(ValueError):
        name = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        if name == "localhost" or ipaddress.ip_address(name).is_loopback:
            return
    raise Refused(
        HTTPStatus.FORBIDDEN,
        "the Host header must be localhost or a loopback address; behind a proxy, give the server a token",
    )


async def read_body(request: Request) -> bytes:
    # A page may send a form or plain text anywhere, but JSON only after a preflight, which we never allow.
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    if media_type.strip().lower() != "application/json":
        raise Refused(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "the body must be JSON, with Content-Type: application/json")
    too_large = Refused(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        f"the body is over the limit of {BODY_BYTES} bytes; send fewer prompts at a time",
    )
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > BODY_BYTES:
            raise too_large
    return bytes(body)
