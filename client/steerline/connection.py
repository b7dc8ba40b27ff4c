"""One gRPC channel: makes calls, uploads the vector sets that the server asks for, and translates errors."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from steerline_data.errors import SteerlineError
from steerline_data.vectors import Vectors

_UPLOADS = 3  # a call may meet another replica each time, or lose its set to other callers' uploads


class Connection:
    def __init__(self, address: str) -> None:
        self.address = address
        local = address.startswith(("127.", "localhost:", "[::1]:"))
        self._channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", int(not local))])
        self._stub: Any = SteerlineServiceStub(self._channel)
        self._uploading: dict[str, asyncio.Task[None]] = {}

    async def close(self) -> None:
        await self._channel.close()

    async def unary(self, method: str, request: Any, sets: Sequence[Vectors] = ()) -> Any:
        async with aclosing(self.stream(method, lambda: request, sets)) as replies:
            return await anext(replies)

    async def stream(self, method: str, request: Callable[[], Any], sets: Sequence[Vectors]) -> AsyncGenerator[Any]:
        """The call's replies. A missing vector set is reported before the first, so starting again repeats none."""
        for uploads_left in range(_UPLOADS, -1, -1):
            call = getattr(self._stub, method)(request())
            try:
                if hasattr(call, "__aiter__"):
                    async for reply in call:
                        yield reply
                else:
                    yield await call
                return
            except grpc.aio.AioRpcError as error:
                if not (sets and uploads_left and _wants_vectors(error)):
                    raise self._translated(error) from error
            finally:
                call.cancel()
            for vectors in sets:
                await self._upload(vectors)

    async def _upload(self, vectors: Vectors) -> None:
        """Concurrent calls that miss the same set share one upload."""

        async def put() -> None:
            try:
                data = await asyncio.to_thread(vectors._to_bytes)
                starts = range(0, len(data), wire.MESSAGE_BYTES)
                chunks = (pb.PutVectorsRequest(chunk=data[at : at + wire.MESSAGE_BYTES]) for at in starts)
                await self.unary("PutVectors", chunks)
            finally:
                del self._uploading[vectors.hash]

        if vectors.hash not in self._uploading:
            self._uploading[vectors.hash] = asyncio.create_task(put())
        await asyncio.shield(self._uploading[vectors.hash])

    def _translated(self, error: grpc.aio.AioRpcError) -> SteerlineError:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            return SteerlineError(
                f"cannot reach a server at {self.address}; is `steerline serve` running there? ({error.details()})"
            )
        return SteerlineError(error.details() or error.code().name)


def _wants_vectors(error: grpc.aio.AioRpcError) -> bool:
    trailers: Any = error.trailing_metadata()
    reason = error_details_pb2.ErrorInfo()
    details = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin") or b"").details
    return any(detail.Unpack(reason) and reason.reason == wire.VECTOR_SET_NOT_FOUND for detail in details)
