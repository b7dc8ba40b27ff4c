"""Batches concurrent calls by token budget, for the one thread that owns the model. No tensors.

A call is cut into chunks that each fit the budget. One within half of it is small, and has a lane of its own. Small
calls and generation steps go first, and cut into a bulk batch wherever the engine pauses, within their share of time.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from steerline_data.errors import SteerlineError
from steerline_server import metrics
from steerline_server.batch import compute, is_alive
from steerline_server.costs import cost_of, unshared_tokens
from steerline_server.decoding import Decoding
from steerline_server.engines.base import Decoder, Engine, Generation, Item, Output, Token
from steerline_server.time_share import TimeShare

_CHUNKS_AHEAD = 2  # of a reader: enough to keep the model busy, and all that a slow reader can make us hold
_READ_BYTES = 256 << 20  # of states in one batch
_PATIENCE = 0.1  # how long to wait for a small batch's callers to call again, as a share of the time that it took


@dataclass
class Usage:
    tokens: int = 0
    computed_tokens: float = 0.0
    queue_seconds: float = 0.0
    compute_seconds: float = 0.0
    served_until: float = 0.0  # so that waiting behind the call's own work does not count as queueing


@dataclass
class _Chunk:
    usage: Usage
    items: list[Item] = field(default_factory=list)
    work: float = 0.0  # as estimated
    tokens: int = 0  # without any sharing
    queued_at: float = 0.0
    result: "Future[list[Output]]" = field(default_factory=Future)


class _Abandoned(Exception):
    """Every caller of the running batch has gone."""


class _Dead(BaseException):
    """Passes the handlers that keep a failure to its own caller."""


class Scheduler:
    def __init__(self, engine: Engine, batch_tokens: int | None = None, decoder: Decoder | None = None) -> None:
        self._engine = engine
        self.budget = batch_tokens or engine.batch_tokens
        self._small: deque[_Chunk] = deque()
        self._bulk: deque[_Chunk] = deque()
        self._wake = threading.Condition()
        self._decoding = Decoding(decoder, lambda: self._submit(self._small, ())) if decoder else None
        self._closed = False
        self._share = TimeShare()
        self._awaited, self._awaited_until = 0, 0.0  # small calls
        self.died: Future[BaseException] = Future()  # gets the cause, if the engine can run nothing more
        metrics.QUEUED.set_function(self._queued)
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    async def run(self, items: Iterable[Item | list[Item]], usage: Usage) -> AsyncGenerator[list[Output]]:
        """The items' outputs in order, some at a time. Those in a list stay in one batch.

        Closing the generator withdraws what is left.
        """
        chunks = self._chunks(items, usage)
        waiting = deque(islice(chunks, _CHUNKS_AHEAD))
        lane = self._small if len(waiting) == 1 and waiting[0].work <= self.budget / 2 else self._bulk
        try:
            self._submit(lane, waiting)
            while waiting:
                yield await asyncio.wrap_future(waiting.popleft().result)
                following = list(islice(chunks, 1))
                waiting.extend(following)
                self._submit(lane, following)
        finally:
            for chunk in waiting:
                chunk.result.cancel()

    def generate(self, generation: Generation) -> AsyncGenerator[Token]:
        assert self._decoding is not None
        return self._decoding.generate(generation)

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify()
        self._thread.join()

    def _queued(self) -> float:
        return sum(chunk.work for chunk in (*self._small.copy(), *self._bulk.copy()) if not chunk.result.cancelled())

    def _submit(self, lane: deque[_Chunk], chunks: Iterable[_Chunk]) -> None:
        with self._wake:
            for chunk in chunks:
                chunk.queued_at = time.monotonic()
                lane.append(chunk)
            self._wake.notify()

    def _chunks(self, items: Iterable[Item | list[Item]], usage: Usage) -> Iterator[_Chunk]:
        chunk, size, read_bytes, layers = _Chunk(usage), 0.0, 0, self._engine.info.layers
        for some in (one if isinstance(one, list) else [one] for one in items):
            cost, reads = cost_of(some, layers, *chunk.items[-1:]), sum(map(self._read_bytes, some))
            if chunk.items and (size + cost.size > self.budget or read_bytes + reads > _READ_BYTES):
                yield chunk
                chunk, size, read_bytes, cost = _Chunk(usage), 0.0, 0, cost_of(some, layers)
            chunk.items += some
            chunk.work += cost.work
            chunk.tokens += sum(map(unshared_tokens, some))
            size += cost.size
            read_bytes += reads
        if chunk.items:
            yield chunk

    def _read_bytes(self, item: Item) -> int:
        if item.read is None or item.read.directions is not None:
            return 0
        return (
            4 * self._engine.info.hidden * len(item.read.layers) * (1 if item.read.pooled else len(item.read.positions))
        )

    def _serve(self) -> None:
        try:
            while True:
                with self._wake:
                    self._wake.wait_for(lambda: self._urgent() or self._bulk or self._closed)
                    self._wake.wait_for(self._all_here, self._awaited_until - time.monotonic())
                if self._closed:
                    return
                if self._urgent() and (not self._bulk or self._share.may_cut_in(time.monotonic())):
                    self._run_urgent()
                else:
                    self._run(self._take(self._bulk), interruptible=True)
        except BaseException as error:
            self.died.set_result(error.__cause__ or error)

    def _urgent(self) -> bool:
        return bool(self._small or (self._decoding and self._decoding.running))

    def _all_here(self) -> bool:
        """Callers in a loop come back together. Without a short wait, the first of them would get a pass to itself."""
        other_work = self._bulk or (self._decoding and self._decoding.running) or self._closed
        return bool(other_work) or len(self._small) >= self._awaited or self._queued() >= self.budget

    def _run_urgent(self) -> None:
        start = time.monotonic()
        self._run(self._take(self._small), interruptible=False)
        if self._decoding and self._decoding.running and (error := self._decoding.step()):
            self._check_engine(error)
        self._share.count_urgent(start, time.monotonic())

    def _check_engine(self, error: Exception) -> None:
        """After some faults, such as CUDA's, everything fails until the process ends."""
        if not isinstance(error, SteerlineError) and not is_alive(self._engine):
            raise _Dead from error

    def _take(self, lane: deque[_Chunk]) -> list[_Chunk]:
        batch: list[_Chunk] = []
        cost = 0.0
        while lane and (not batch or cost + lane[0].work <= self.budget):
            chunk = lane.popleft()
            if not chunk.result.cancelled():
                batch.append(chunk)
                cost += chunk.work
                chunk.usage.queue_seconds += time.monotonic() - max(chunk.queued_at, chunk.usage.served_until)
        return batch

    def _run(self, batch: list[_Chunk], interruptible: bool) -> None:
        lent = 0.0

        def pause() -> None:
            nonlocal lent
            if self._closed or all(chunk.result.cancelled() for chunk in batch):
                raise _Abandoned
            if interruptible and self._urgent() and self._share.may_cut_in(now := time.monotonic()):
                self._run_urgent()
                lent += time.monotonic() - now

        if not batch:
            return
        start = time.monotonic()
        try:
            outputs, work = compute(self._engine, [item for chunk in batch for item in chunk.items], pause)
        except _Abandoned:
            return
        except Exception as error:
            if len(batch) == 1:
                self._check_engine(error)
                with suppress(InvalidStateError):  # cancelled meanwhile
                    batch[0].result.set_exception(error)
                return
        else:
            if not interruptible:  # counted before the answers go out, or a quick caller would count twice
                self._awaited = len(batch) + len(self._small)
                self._awaited_until = time.monotonic() + _PATIENCE * (time.monotonic() - start)
            remaining, cost = iter(outputs), sum(chunk.work for chunk in batch)
            metrics.BATCH.observe(work)
            metrics.COMPUTED.inc(work)
            metrics.SAVED.inc(max(sum(chunk.tokens for chunk in batch) - work, 0))
            for chunk in batch:
                chunk.usage.tokens += chunk.tokens
                chunk.usage.compute_seconds += time.monotonic() - start - lent
                chunk.usage.served_until = time.monotonic()
                chunk.usage.computed_tokens += work * chunk.work / cost
                own = list(islice(remaining, len(chunk.items)))
                with suppress(InvalidStateError):
                    chunk.result.set_result(own)
            return
        for chunk in batch:  # so that a failure reaches only the caller that caused it
            self._run([chunk], interruptible)
