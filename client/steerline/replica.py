"""One gRPC channel: makes calls, uploads the vector sets that the server asks for, and translates errors."""

import asyncio
import os
import random
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing
from pathlib import Path

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from steerline_data.errors import NotLearned, SteerlineError
from steerline_data.sae import Sae
from steerline_data.vectors import Vectors

# Gives a call's request, or the stream of its requests. Each attempt at the call needs a new one.
MakeRequest = Callable[[], Message | Iterator[Message] | AsyncIterator[Message]]
_UPLOADS = 3  # a call may meet another replica each time, or lose its set to other callers' uploads
# What gRPC reports when a connection breaks. The server's own errors come with details.
_BROKEN = {grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL}
# The pause before a busy server is asked again doubles from the first to the longest.
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2
_POLL_SECONDS = 0.25  # between two questions to a server that has gone away


class ServerLost(SteerlineError):
    """The server cannot be reached, or went away during a call."""


def checked_token(token: str | None) -> str | None:
    """Returns the token that is given, or else STEERLINE_TOKEN, without the white space around it."""
    if token is None:
        token = os.environ.get("STEERLINE_TOKEN")
    if token is None:
        return None
    token = token.strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise SteerlineError("the token is empty, or holds more than ASCII letters, digits and marks")
    return token


class Replica:
    def __init__(
        self, address: str, token: str | None, tls_ca: str | os.PathLike[str] | None, retry_seconds: float
    ) -> None:
        self.address = address
        self.has_answered = False
        self._retry_seconds = retry_seconds
        self._token = checked_token(token)
        self._channel = _open_channel(address, tls_ca)
        self._stub = SteerlineServiceStub(self._channel)
        self._uploading: dict[str, asyncio.Task[None]] = {}  # by the set's hash

    async def close(self) -> None:
        await self._channel.close()

    async def info(self) -> pb.InfoResponse:
        reply = await self._reply("Info", pb.InfoRequest)
        assert isinstance(reply, pb.InfoResponse)
        return reply

    async def wait_for_answer(self) -> None:
        while not await self._answers():
            await asyncio.sleep(_POLL_SECONDS)

    async def _answers(self) -> bool:
        try:
            await self.info()
        except ServerLost:
            return False
        except SteerlineError:
            return True  # a refusal is an answer too, and the next call will report it
        return True

    async def stream(
        self, method: str, request: MakeRequest, sets: Sequence[Vectors | Sae] = (), fingerprint: str = ""
    ) -> AsyncGenerator[Message]:
        """Yields the call's replies. It is made again if the server lacks one of the sets, or is busy.

        The server reports either before its first reply, so none is repeated.
        """
        uploads = 0
        pause = _FIRST_PAUSE_SECONDS
        waited = 0.0
        while True:
            call = getattr(self._stub, method)(request(), metadata=self._metadata(fingerprint))
            try:
                if hasattr(call, "__aiter__"):
                    async for reply in call:
                        yield reply
                else:
                    reply = await call
                    self.has_answered = True
                    yield reply
                return
            except grpc.aio.AioRpcError as error:
                reason = _reason(error)
                should_upload = reason == wire.VECTOR_SET_NOT_FOUND and bool(sets) and uploads < _UPLOADS
                should_wait = reason == wire.SERVER_BUSY and waited < self._retry_seconds
                if not should_upload and not should_wait:
                    raise self._translated(error, reason) from error
            finally:
                call.cancel()
            if should_upload:
                uploads += 1
                for vectors in sets:
                    await self._upload(vectors)
            else:
                await asyncio.sleep(pause * random.uniform(0.5, 1.5))  # so that callers do not all return together
                waited += pause
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                uploads = 0  # a busy server may well forget the set while we wait

    def _metadata(self, fingerprint: str) -> tuple[tuple[str, str], ...]:
        metadata = {}
        if self._token:
            metadata["authorization"] = f"Bearer {self._token}"
        if fingerprint:
            metadata[wire.FINGERPRINT] = fingerprint
        return tuple(metadata.items())

    async def _reply(self, method: str, request: MakeRequest) -> Message:
        async with aclosing(self.stream(method, request)) as replies:
            return await anext(replies)

    async def _upload(self, vectors: Vectors | Sae) -> None:
        """Uploads the set. Concurrent calls that miss the same set share one upload."""

        async def put() -> None:
            try:
                data = await asyncio.to_thread(vectors._to_bytes)
                await self._reply("PutVectors", lambda: _upload_requests(data))
            finally:
                del self._uploading[vectors.hash]

        if vectors.hash not in self._uploading:
            self._uploading[vectors.hash] = asyncio.create_task(put())
        await asyncio.shield(self._uploading[vectors.hash])

    def _translated(self, error: grpc.aio.AioRpcError, reason: str | None) -> SteerlineError:
        if reason == wire.NOT_LEARNED:
            return NotLearned(error.details())
        connection_broke = error.code() in _BROKEN and reason is None
        if error.code() != grpc.StatusCode.UNAVAILABLE and not connection_broke:
            return SteerlineError(error.details() or error.code().name)
        if self.has_answered:
            return ServerLost(f"the server at {self.address} went away ({error.details()})")
        if self.address.startswith("tls://"):
            advice = "with TLS, under a certificate for that name which the system or STEERLINE_TLS_CA trusts?"
        else:
            advice = f"without TLS? With it, the address is tls://{self.address}"
        return ServerLost(
            f"cannot reach a server at {self.address}; is `steerline serve` running there, {advice} ({error.details()})"
        )


def _upload_requests(data: bytes) -> Iterator[pb.PutVectorsRequest]:
    for start in range(0, len(data), wire.MESSAGE_BYTES):
        yield pb.PutVectorsRequest(chunk=data[start : start + wire.MESSAGE_BYTES])


def _open_channel(address: str, tls_ca: str | os.PathLike[str] | None) -> grpc.aio.Channel:
    target = address.removeprefix("tls://")
    is_loopback = target.startswith(("127.", "localhost:", "[::1]:"))
    options = [
        ("grpc.enable_http_proxy", 0 if is_loopback else 1),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.keepalive_time_ms", 360_000),  # notices a host that vanished; servers allow a ping in 5 minutes
        ("grpc.use_local_subchannel_pool", 1),  # or a new client would inherit an old one's failure
    ]
    if not address.startswith("tls://"):
        if tls_ca:
            raise SteerlineError(f"tls_ca goes with an address such as tls://{address}")
        return grpc.aio.insecure_channel(target, options)
    authority = tls_ca or os.environ.get("STEERLINE_TLS_CA")
    credentials = grpc.ssl_channel_credentials(Path(authority).read_bytes() if authority else None)
    return grpc.aio.secure_channel(target, credentials, options)


def _reason(error: grpc.aio.AioRpcError) -> str | None:
    """Returns the reason in the error's details: '' if they name none, and None if the server did not send it."""
    trailers = error.trailing_metadata()
    status = trailers.get("grpc-status-details-bin") if trailers else None
    if not status:
        return None
    info = error_details_pb2.ErrorInfo()
    for detail in status_pb2.Status.FromString(status).details:
        if detail.Unpack(info):
            return str(info.reason)
    return ""
