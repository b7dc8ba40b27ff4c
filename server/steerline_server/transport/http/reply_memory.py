"""The memory that replies take until their clients have read them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from steerline_server.limits import Busy, OverLimit

_TOKEN_BYTES = 400  # that a reply holds for a token, as objects and as JSON
_LOGPROB_BYTES = 400  # and for each of its logprobs
_REMEDY = "lower max_tokens, n or logprobs, send fewer prompts, or stream it"


def token_bytes(top_logprobs: int | None) -> int:
    """Returns what a reply holds for one token, with its own logprob and so many others, or with none."""
    if top_logprobs is None:
        return _TOKEN_BYTES
    return _TOKEN_BYTES + _LOGPROB_BYTES * (top_logprobs + 1)


@dataclass(eq=False)
class Share:
    """The bytes that one reply holds."""

    size: int


class ReplyMemory:
    """All replies under way share the budget. Each holds what it has so far, and reserves nothing beyond that.

    While the budget is full, the replies that have begun wait, and none fails. The largest alone goes on, so that it
    ends and makes room. No reply may outgrow the budget, so together they take at most twice that.

    Only the event loop uses this class.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._held = 0
        self._shares: set[Share] = set()
        self._released = asyncio.Event()

    def check_fits(self, size: int) -> None:
        """Refuses, before any work, a reply that could not have this size even if it were the only one."""
        if size > self._budget:
            raise OverLimit(f"the reply could take {size} bytes, over the limit of {self._budget}; {_REMEDY}")

    @contextmanager
    def one_reply(self, size: int) -> Iterator[Share]:
        """Yields the share of a reply that starts at this size, and gives all of it back at the end."""
        if size and self._held + size > self._budget:
            raise Busy("the replies under way fill the server's result_bytes; try again shortly")
        share = Share(size)
        self._shares.add(share)
        self._held += size
        try:
            yield share
        finally:
            self._shares.remove(share)
            self._held -= share.size
            self._released.set()

    async def grow(self, share: Share, size: int) -> None:
        """Adds to a reply's share, once there is room. Its generation pauses meanwhile, as an unread stream's does."""
        if share.size + size > self._budget:
            raise OverLimit(f"the reply has grown past the limit of {self._budget} bytes; {_REMEDY}")
        while self._held + size > self._budget and share.size < max(other.size for other in self._shares):
            self._released.clear()
            await self._released.wait()
        share.size += size
        self._held += size
