"""A server, or several replicas of one: each call goes to the least busy, and work outlives one that is lost."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from google.protobuf.message import Message

from steerline.replica import MakeRequest, Replica, ServerLost
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.sae import Sae
from steerline_data.vectors import Vectors

T = TypeVar("T")
Addresses = str | Sequence[str]
RETRY_SECONDS = 300.0
_LOG = logging.getLogger("steerline")
_RESTARTS = 10  # during one piece of work, which may be what brings the server down
# A message names the first of these fields of Info in which two servers differ.
_COMPARED_FIELDS = ("model", "revision", "dtype", "engine", "vectors_hash", "results_format", "fingerprint")


class Connection:
    def __init__(
        self,
        address: Addresses,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        addresses = [address] if isinstance(address, str) else list(dict.fromkeys(address))
        if not addresses:
            raise SteerlineError("give the address of at least one server")
        self.address = ", ".join(addresses)
        self.replicas = len(addresses)
        self.may_return = True  # a server that has gone away is worth waiting for
        self._retry_seconds = retry_seconds
        self._calls_under_way = {Replica(address, token, tls_ca, retry_seconds): 0 for address in addresses}
        self._lost: dict[Replica, asyncio.Task[None]] = {}  # each task ends when its replica answers again

    async def close(self) -> None:
        for waiting in self._lost.values():
            waiting.cancel()
        await asyncio.gather(*self._lost.values(), return_exceptions=True)
        for replica in self._calls_under_way:
            await replica.close()

    async def info(self) -> pb.InfoResponse:
        """Returns what the replicas say of themselves, and refuses replicas whose numbers would differ.

        One that is away now is held to the fingerprint that each call carries.
        """
        infos = await self.retry(self._infos_by_address)
        (first_address, first), *others = infos.items()
        for address, other in others:
            if other.fingerprint != first.fingerprint:
                field = next(field for field in _COMPARED_FIELDS if getattr(first, field) != getattr(other, field))
                raise SteerlineError(
                    f"the servers at {first_address} and {address} are not replicas of one another: their {field} is "
                    f"{getattr(first, field)!r} and {getattr(other, field)!r}"
                )
        return first

    async def _infos_by_address(self) -> dict[str, pb.InfoResponse]:
        """Asks the replicas at once, and returns the answers of those that are there. At least one must be."""
        asked = self._candidates()
        replies = await asyncio.gather(*(replica.info() for replica in asked), return_exceptions=True)
        infos = {}
        losses = {}
        for replica, reply in zip(asked, replies, strict=True):
            if isinstance(reply, ServerLost):
                losses[replica] = reply
            elif isinstance(reply, BaseException):
                raise reply
            else:
                infos[replica.address] = reply
        for replica, error in losses.items():
            self._lose(replica, error, others_remain=bool(infos))
        if not infos:
            raise losses[asked[0]]
        return infos

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Does `attempt` again from its start if its server is lost: on another, or on the first that comes back."""
        for _ in range(_RESTARTS * self.replicas):
            try:
                return await attempt()
            except ServerLost:
                if not self._worth_waiting():
                    raise
            if not self._live():
                await self._wait_for_any()
        raise ServerLost(f"the server at {self.address} went away {_RESTARTS} times during one piece of work")

    async def _wait_for_any(self) -> None:
        returned, _ = await asyncio.wait(
            self._lost.values(), timeout=self._retry_seconds, return_when=asyncio.FIRST_COMPLETED
        )
        if not returned:
            raise ServerLost(
                f"the server at {self.address} went away, and did not return in {self._retry_seconds:g} s; "
                "the same command resumes"
            )

    async def unary(self, method: str, request: Message, fingerprint: str = "") -> Any:
        """Returns a call's one reply, whose type follows from the method's name. A lost call is made again."""

        async def attempt() -> Message:
            async with aclosing(self.stream(method, lambda: request, (), fingerprint)) as replies:
                reply: Message = await anext(replies)
                return reply

        return await self.retry(attempt)

    async def stream(
        self, method: str, request: MakeRequest, sets: Sequence[Vectors | Sae] = (), fingerprint: str = ""
    ) -> AsyncGenerator[Any]:
        """Yields the replies of the least busy replica, whose type follows from the method's name."""
        replica = min(self._candidates(), key=self._calls_under_way.__getitem__)
        self._calls_under_way[replica] += 1
        try:
            async with aclosing(replica.stream(method, request, sets, fingerprint)) as replies:
                async for reply in replies:
                    yield reply
        except ServerLost as error:
            self._lose(replica, error, others_remain=any(other is not replica for other in self._live()))
            raise
        finally:
            self._calls_under_way[replica] -= 1

    def _live(self) -> list[Replica]:
        """Returns the replicas that were never lost, or have answered since."""
        return [replica for replica in self._calls_under_way if replica not in self._lost or self._lost[replica].done()]

    def _candidates(self) -> list[Replica]:
        """Returns the replicas that a call may try: the live ones or, if none is, all."""
        return self._live() or list(self._calls_under_way)

    def _worth_waiting(self) -> bool:
        return self.may_return and any(replica.has_answered for replica in self._calls_under_way)

    def _lose(self, replica: Replica, error: ServerLost, others_remain: bool) -> None:
        """Sets a replica aside until it answers again."""
        if replica not in self._live() or not self._worth_waiting():
            return
        if others_remain:
            _LOG.warning("Going on without %s until it answers: %s", replica.address, error)
        else:
            _LOG.warning("Lost the server at %s; waiting up to %g s for it", replica.address, self._retry_seconds)
        self._lost[replica] = asyncio.create_task(replica.wait_for_answer())
