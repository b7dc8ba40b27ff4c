"""Cutting a call's items into chunks that each fit a batch."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from steerline_server.engines.costs import Costs, unshared_tokens
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import Output


class UsageFigures(NamedTuple):
    """The fields of the proto's Usage, which describes them."""

    tokens: int
    computed_tokens: float
    queue_seconds: float
    compute_seconds: float


@dataclass
class Usage:
    """What one call has taken so far."""

    tokens: int = 0
    computed_tokens: float = 0.0
    queue_seconds: float = 0.0
    compute_seconds: float = 0.0
    served_until: float = 0.0  # so that waiting behind the call's own work does not count as queueing

    def add_concurrent(self, others: "list[Usage]") -> None:
        """Adds work that ran side by side: its tokens add up, and its times do not."""
        self.tokens += sum(usage.tokens for usage in others)
        self.computed_tokens += sum(usage.computed_tokens for usage in others)
        self.queue_seconds += min((usage.queue_seconds for usage in others), default=0)
        self.compute_seconds += max((usage.compute_seconds for usage in others), default=0)

    def figures(self) -> UsageFigures:
        return UsageFigures(self.tokens, self.computed_tokens, self.queue_seconds, self.compute_seconds)


@dataclass(eq=False)
class Chunk:
    """Consecutive items of one call, which go into a batch together."""

    usage: Usage
    items: list[Item] = field(default_factory=list)
    work: float = 0.0  # in tokens through the whole model, as estimated
    tokens: int = 0  # that it would take without any sharing
    result_bytes: int = 0
    queued_at: float = 0.0
    result: "Future[list[Output]]" = field(default_factory=Future)


def cut_into_chunks(
    items: Iterable[Item | list[Item]], usage: Usage, costs: Costs, most_tokens: int, most_bytes: Callable[[], int]
) -> Iterator[Chunk]:
    """Yields chunks within both limits, unless one entry alone is over them. Items in a list stay in one chunk."""
    chunk = Chunk(usage)
    size = 0.0  # of the chunk, as `Cost.size`
    for entry in items:
        together = entry if isinstance(entry, list) else [entry]
        cost = costs.of(together, previous=chunk.items[-1] if chunk.items else None)
        result_bytes = sum(len(item.cases) * item.case_bytes for item in together)
        if chunk.items and (size + cost.size > most_tokens or chunk.result_bytes + result_bytes > most_bytes()):
            yield chunk
            chunk = Chunk(usage)
            size = 0.0
            cost = costs.of(together)  # with no item before them to share with
        chunk.items += together
        chunk.work += cost.work
        chunk.tokens += sum(map(unshared_tokens, together))
        chunk.result_bytes += result_bytes
        size += cost.size
    if chunk.items:
        yield chunk
