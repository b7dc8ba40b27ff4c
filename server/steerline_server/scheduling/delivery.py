"""Getting results to their callers within one budget of bytes, however slowly the callers read.

Half of the budget is leased to chunks, from when they are queued until their last output is taken. A caller that
stalls while others wait loses its leases: its outputs are dropped, and computed again if it ever reads on.

The other half covers the message that each call has on its way, which cannot be taken back. With n calls open, a
message is 1/n of a size that makes the sum over any order of stalling fit.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from steerline_server import metrics
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.base import LongResult
from steerline_server.scheduling.chunks import Chunk

_CHUNKS_AHEAD = 2  # how many are queued ahead of a reader: enough to keep the model busy
_STALL_SECONDS = 1.0  # how long a reader may keep its leases waiting, in all, before it can lose them
_COPIES = 6  # of a message on its way: its outputs, table, Arrow stream, protobuf, bytes and gRPC's own
_LARGEST_MESSAGE = 2 << 20


class ResultBudget:
    """The bytes that all calls' results may take together. Only the event loop uses it."""

    def __init__(self, total: int, most_calls: int) -> None:
        self._leasable = total // 2
        self._free = self._leasable
        self.largest_item = self._leasable // 2
        self._message_share = (total - self._leasable) / _COPIES / (1 + math.log(most_calls))
        self.deliveries: dict[Delivery, None] = {}  # the oldest first
        self._lease_queue = asyncio.Lock()  # held by the caller that has waited longest for a lease
        self._released = asyncio.Event()

    @property
    def leased(self) -> int:
        return self._leasable - self._free

    def message_bytes(self) -> int:
        return min(_LARGEST_MESSAGE, int(self._message_share / max(len(self.deliveries), 1)))

    def chunk_bytes(self) -> int:
        return self._leasable // (2 * _CHUNKS_AHEAD * max(len(self.deliveries), 1))

    def try_lease(self, size: int) -> bool:
        """Takes a lease if that needs no wait, and passes nobody who is waiting."""
        if size and (size > self._free or self._lease_queue.locked()):
            return False
        self._free -= size
        return True

    async def lease(self, size: int) -> None:
        """Waits for a lease, first come, first served. What could never fit gets the whole budget to itself."""
        async with self._lease_queue:
            while self._free < min(size, self._leasable):
                stalled = next((delivery for delivery in self.deliveries if delivery.is_stalled()), None)
                if stalled is not None:
                    stalled.drop()
                    continue
                self._released.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), _STALL_SECONDS / 4)
            self._free -= size

    def release(self, size: int) -> None:
        self._free += size
        self._released.set()


@dataclass
class _Pending:
    """A chunk that has been cut, and whose outputs the caller has not all taken."""

    chunk: Chunk
    lease: int | None = None  # None until it is queued
    items_taken: int = 0
    entries_taken: int = 0  # of the next item's long result


class Delivery:
    """One call's chunks, on their way through the engine to its caller."""

    def __init__(self, budget: ResultBudget, chunks: Iterator[Chunk], submit: Callable[[Chunk, bool], None]) -> None:
        """`submit` queues a chunk, and is told whether that is the call's only one."""
        self._budget = budget
        self._chunks = chunks
        self._submit = submit
        self._ahead: deque[_Pending] = deque()
        self._chunks_cut = 0
        self._stalled_for = 0.0  # seconds that the caller has spent on earlier messages of the chunk at hand
        self._stalled_at = math.inf  # when it was given the message that it has now, if it has one

    async def outputs(self) -> AsyncGenerator[list[Output]]:
        self._budget.deliveries[self] = None
        try:
            while self._look_ahead():
                first = self._ahead[0]
                if first.lease is None:
                    size = self._lease_for(first)
                    await self._budget.lease(size)
                    self._queue(first, size)
                    self._look_ahead()
                await asyncio.wrap_future(first.chunk.result)
                taken = _take(first, self._budget.message_bytes())
                if first.items_taken == len(first.chunk.items):
                    self._withdraw(self._ahead.popleft())
                    self._stalled_for = 0
                    self._look_ahead()
                self._stalled_at = time.monotonic()
                yield taken
                self._stalled_for += time.monotonic() - self._stalled_at
                self._stalled_at = math.inf
        finally:
            self.drop()
            del self._budget.deliveries[self]

    def is_stalled(self) -> bool:
        waited = self._stalled_for + time.monotonic() - self._stalled_at
        return waited >= _STALL_SECONDS and any(pending.lease for pending in self._ahead)

    def drop(self) -> None:
        """Gives up every lease, and the outputs that the caller has not taken."""
        for pending in self._ahead:
            self._withdraw(pending)
        self._stalled_for = 0

    def _look_ahead(self) -> bool:
        """Queues the next chunks as far as there is room at once. Says whether any are left."""
        with metrics.stage("cut"):
            for chunk in islice(self._chunks, _CHUNKS_AHEAD - len(self._ahead)):
                self._ahead.append(_Pending(chunk))
                self._chunks_cut += 1
        for pending in self._ahead:
            if pending.lease is None:
                size = self._lease_for(pending)
                if not self._budget.try_lease(size):
                    break
                self._queue(pending, size)
        return bool(self._ahead)

    def _lease_for(self, pending: _Pending) -> int:
        """Returns the bytes that the chunk must lease.

        Results that are a small part of a message need none, so a small call never waits for a large one's room.
        """
        if pending.chunk.result_bytes <= self._budget.message_bytes() // 2:
            return 0
        return pending.chunk.result_bytes

    def _queue(self, pending: _Pending, lease: int) -> None:
        pending.lease = lease
        is_whole_call = self._chunks_cut == 1
        self._submit(pending.chunk, is_whole_call)

    def _withdraw(self, pending: _Pending) -> None:
        """Lets go of the chunk's outputs, and leaves it ready to be queued again for those that were not taken."""
        chunk = pending.chunk
        was_computed = not chunk.result.cancel()
        if was_computed and not chunk.result.exception():
            chunk.result.result().clear()  # an awaited future is in a cycle, and lives until a full collection
        self._budget.release(pending.lease or 0)
        uncounted_tokens = 0 if was_computed else chunk.tokens  # the call's usage counts each token once
        untaken = chunk.items[pending.items_taken :]
        pending.chunk = replace(chunk, items=untaken, tokens=uncounted_tokens, result=Future())
        pending.lease = None
        pending.items_taken = 0


def _take(pending: _Pending, room: int) -> list[Output]:
    """Returns the chunk's next outputs, up to about `room` bytes.

    A long result comes in parts, each as an output. The item's other results come with the last part.
    """
    outputs = pending.chunk.result.result()
    taken: list[Output] = []
    while pending.items_taken < len(outputs) and (room > 0 or not taken):
        output = outputs[pending.items_taken]
        if long_result := output.find(LongResult):
            entry_bytes = long_result.message_bytes // long_result.entry_count
            stop = pending.entries_taken + max(room // entry_bytes, 1)
            part = long_result.of_entries(slice(pending.entries_taken, stop))
            if stop < long_result.entry_count:
                pending.entries_taken = stop
                return [*taken, Output((part,))]
            pending.entries_taken = 0
            output = Output(tuple(part if result is long_result else result for result in output.results))
        room -= sum(result.message_bytes for result in output.results)
        taken.append(output)
        pending.items_taken += 1
    return taken
