"""The memory that replies take until their clients have read them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from steerline_server.limits import Busy, OverLimit

_TOKEN_BYTES = 400  # that a reply holds for a token, as objects and as JSON
_LOGPROB_BYTES = 400  # and for each of its logprobs
_REMEDY = "lower max_tokens, n or logprobs, send fewer prompts, or stream it"


def token_bytes(top_logprobs: int | None) -> int:
    """Returns what a reply holds for one token, with its own logprob and so many others, or with none."""
    if top_logprobs is None:
        return _TOKEN_BYTES
    return _TOKEN_BYTES + _LOGPROB_BYTES * (top_logprobs + 1)


class ReplyMemory:
    """All replies under way share the budget. Each holds what it has so far, and reserves nothing beyond that."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._held = 0

    def check_fits(self, size: int) -> None:
        """Refuses, before any work, a reply that could not have this size even if it were the only one."""
        if size > self._budget:
            raise OverLimit(f"the reply could take {size} bytes, over the limit of {self._budget}; {_REMEDY}")

    @contextmanager
    def one_reply(self) -> Iterator[Callable[[int], None]]:
        """Yields the function by which a reply takes more bytes. They are all given back at the end."""
        own = 0

        def hold(size: int) -> None:
            nonlocal own
            if own + size > self._budget:
                raise OverLimit(f"the reply has grown past the limit of {self._budget} bytes; {_REMEDY}")
            if self._held + size > self._budget:
                raise Busy("the replies under way fill the server's result_bytes; try again shortly")
            own += size
            self._held += size

        try:
            yield hold
        finally:
            self._held -= own
