"""The memory that replies take until their clients have read them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from steerline_server.limits import Busy, OverLimit
from steerline_server.transport.http.connection import ClientConnection

_TOKEN_BYTES = 400  # that a reply holds for a token, as objects and as JSON
_LOGPROB_BYTES = 400  # and for each of its logprobs
_READING_BYTES = 100  # and for each monitor's reading
_REMEDY = "lower max_tokens, n or logprobs, send fewer prompts or monitors, or stream it"


def token_bytes(top_logprobs: int | None, monitors: int = 0) -> int:
    """Returns what a reply holds for one token, with its own logprob and so many others, or with none."""
    logprobs = 0 if top_logprobs is None else top_logprobs + 1
    return _TOKEN_BYTES + _LOGPROB_BYTES * logprobs + _READING_BYTES * monitors


@dataclass(eq=False)
class MemoryShare:
    """The bytes that one reply holds."""

    size: int
    connection: ClientConnection
    growing: bool  # whether it is still being gathered. Otherwise its client decides when it ends.


class ReplyMemory:
    """All replies under way share the budget. Each holds what it has so far, and reserves nothing beyond that.

    While the budget is full, the growing replies wait, and none fails. The largest of them alone goes on, so that it
    ends and makes room. It stops at twice the budget, which it can reach only beside replies that are not being read.
    A reply whose client has used up its patience is cut off once another would have to wait or be refused.

    Only the event loop uses this class.
    """

    def __init__(self, budget: int, patience_seconds: float = 30) -> None:
        self._budget = budget
        self._patience_seconds = patience_seconds
        self._held = 0
        self._shares: set[MemoryShare] = set()
        self._changed = asyncio.Event()

    def check_fits(self, size: int) -> None:
        """Refuses, before any work, a reply that could not have this size even if it were the only one."""
        if size > self._budget:
            raise OverLimit(f"the reply could take {size} bytes, over the limit of {self._budget}; {_REMEDY}")

    @contextmanager
    def one_reply(self, size: int, connection: ClientConnection, growing: bool) -> Iterator[MemoryShare]:
        """Yields the share of a reply that starts at this size, and gives all of it back at the end."""
        if size and not self._make_room(size):
            raise Busy("the replies under way fill the server's result_bytes; try again shortly")
        share = MemoryShare(size, connection, growing)
        self._shares.add(share)
        self._held += size
        try:
            yield share
        finally:
            self._shares.remove(share)
            self._release(share)

    async def grow(self, share: MemoryShare, size: int) -> None:
        """Adds to a reply's share, once there is room. Its generation pauses meanwhile, as an unread stream's does."""
        if share.size + size > self._budget:
            raise OverLimit(f"the reply has grown past the limit of {self._budget} bytes; {_REMEDY}")
        while not self._may_grow(share, size) and not self._make_room(size):
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):  # a client may have used up its patience by then
                    await self._changed.wait()
        share.size += size
        self._held += size

    def stop_growing(self, share: MemoryShare) -> None:
        """Notes that the reply is whole, so that the next largest goes on without waiting for its client."""
        share.growing = False
        self._changed.set()

    def _may_grow(self, share: MemoryShare, size: int) -> bool:
        if self._held + size <= self._budget:
            return True
        largest = max(other.size for other in self._shares if other.growing)
        return share.size == largest and self._held + size <= 2 * self._budget

    def _make_room(self, size: int) -> bool:
        """Cuts off overdue replies, the largest first, until the budget has this much room. Returns whether it has."""
        while self._held + size > self._budget:
            overdue = [share for share in self._shares if share.size and self._is_overdue(share)]
            if not overdue:
                return False
            largest = max(overdue, key=lambda share: share.size)
            largest.connection.hung_up.set()
            self._release(largest)
        return True

    def _is_overdue(self, share: MemoryShare) -> bool:
        return share.connection.stalled_seconds() > self._patience_seconds

    def _release(self, share: MemoryShare) -> None:
        self._held -= share.size
        share.size = 0
        self._changed.set()
