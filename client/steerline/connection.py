"""A server, or several replicas of one: each call goes to the least busy, and work outlives one that is lost."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from steerline.replica import Replica, ServerLost
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.sae import Sae
from steerline_data.vectors import Vectors

T = TypeVar("T")
Addresses = str | Sequence[str]
RETRY_SECONDS = 300.0
_LOG = logging.getLogger("steerline")
_RESTARTS = 10  # during one piece of work, which may be what brings the server down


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
        self.address, self.replicas = ", ".join(addresses), len(addresses)
        self._retry_seconds = retry_seconds
        self._calls = {Replica(one, token, tls_ca, retry_seconds): 0 for one in addresses}  # under way
        self._lost: dict[Replica, asyncio.Task[None]] = {}  # each ends when its replica answers again
        self.may_return = True  # once it has gone away

    async def close(self) -> None:
        for waiting in self._lost.values():
            waiting.cancel()
        await asyncio.gather(*self._lost.values(), return_exceptions=True)
        for replica in self._calls:
            await replica.close()

    async def info(self) -> pb.InfoResponse:
        """Refuses replicas whose numbers would differ. One that returns later is held to the calls' fingerprint."""

        async def ask_all() -> dict[str, pb.InfoResponse]:
            asked = self._live() or list(self._calls)
            replies = await asyncio.gather(
                *(one.reply("Info", pb.InfoRequest) for one in asked), return_exceptions=True
            )
            found = {}
            for replica, reply in zip(asked, replies, strict=True):
                if not isinstance(reply, BaseException):
                    found[replica.address] = reply
                elif not isinstance(reply, ServerLost):
                    raise reply
            for replica, reply in zip(asked, replies, strict=True):
                if isinstance(reply, ServerLost):
                    self._lose(replica, reply, bool(found))
            if not found:
                raise next(reply for reply in replies if isinstance(reply, ServerLost))
            return found

        (first, info), *others = (await self.retry(ask_all)).items()
        for address, other in others:
            if other.fingerprint != info.fingerprint:
                names = ("model", "revision", "dtype", "engine", "vectors_hash", "results_format")
                name = next((name for name in names if getattr(info, name) != getattr(other, name)), "fingerprint")
                raise SteerlineError(
                    f"the servers at {first} and {address} are not replicas of one another: their {name} is "
                    f"{getattr(info, name)!r} and {getattr(other, name)!r}"
                )
        return info

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Does `attempt` again from its start if its server is lost: on another, or on the first that comes back."""
        for _ in range(_RESTARTS * self.replicas):
            try:
                return await attempt()
            except ServerLost:
                if not self._worth_waiting():
                    raise
            if not self._live():
                done, _ = await asyncio.wait(
                    self._lost.values(), timeout=self._retry_seconds, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    raise ServerLost(
                        f"the server at {self.address} went away, and did not return in {self._retry_seconds:g} s; "
                        "the same command resumes"
                    )
        raise ServerLost(f"the server at {self.address} went away {_RESTARTS} times during one piece of work")

    async def unary(self, method: str, request: Any, fingerprint: str = "") -> Any:
        async def attempt() -> Any:
            async with aclosing(self.stream(method, lambda: request, (), fingerprint)) as replies:
                return await anext(replies)

        return await self.retry(attempt)

    async def stream(
        self, method: str, request: Callable[[], Any], sets: Sequence[Vectors | Sae] = (), fingerprint: str = ""
    ) -> AsyncGenerator[Any]:
        replica = min(self._live() or self._calls, key=self._calls.__getitem__)
        self._calls[replica] += 1
        try:
            async with aclosing(replica.stream(method, request, sets, fingerprint)) as replies:
                async for reply in replies:
                    yield reply
        except ServerLost as error:
            self._lose(replica, error, any(other is not replica for other in self._live()))
            raise
        finally:
            self._calls[replica] -= 1

    def _live(self) -> list[Replica]:
        return [replica for replica in self._calls if replica not in self._lost or self._lost[replica].done()]

    def _worth_waiting(self) -> bool:
        return self.may_return and any(replica.has_answered for replica in self._calls)

    def _lose(self, replica: Replica, error: ServerLost, others_remain: bool) -> None:
        if replica not in self._live() or not self._worth_waiting():
            return
        if others_remain:
            _LOG.warning("Going on without %s until it answers: %s", replica.address, error)
        else:
            _LOG.warning("Lost the server at %s; waiting up to %g s for it", replica.address, self._retry_seconds)
        self._lost[replica] = asyncio.create_task(replica.wait_for_answer())
