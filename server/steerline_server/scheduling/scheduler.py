"""Batches concurrent calls by token budget, for the one thread that owns the model. No tensors.

A call is cut into chunks that each fit the budget. One within half of it is small, and has a lane of its own. Small
calls and the next step of every generation make one urgent batch, which goes first, and cuts into a bulk batch
wherever the engine pauses, within its share of time.
"""

import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import aclosing, suppress
from itertools import islice

from steerline_data.errors import SteerlineError
from steerline_server import metrics
from steerline_server.engines.base import Engine, Following, SelfDrivenEngine, SteppedEngine
from steerline_server.engines.generation import Generation
from steerline_server.engines.items import Item, Output
from steerline_server.engines.readouts.sample import SampledToken
from steerline_server.limits import Limits
from steerline_server.scheduling.batch import compute, is_alive
from steerline_server.scheduling.chunks import Chunk, Usage, cut_into_chunks
from steerline_server.scheduling.delivery import Delivery, ResultBudget
from steerline_server.scheduling.generations import Generations
from steerline_server.scheduling.time_share import TimeShare

_PATIENCE = 0.1  # how long to wait for a small batch's callers to call again, as a share of the time that it took
_PREFILL_SHARE = 8  # of the budget, in a step of the generations


class _Abandoned(Exception):
    """Every caller of the running batch has gone."""


class _Dead(BaseException):
    """Passes the handlers that keep a failure to its own caller."""


class Scheduler:
    def __init__(self, engine: Engine, limits: Limits, batch_tokens: int | None = None) -> None:
        self.engine, self.budget = engine, batch_tokens or engine.batch_tokens
        self.results = ResultBudget(limits.result_bytes, limits.streams + limits.queued_calls)
        self._backlog_bytes = limits.result_bytes // (2 * limits.streams)  # of one generation's unread tokens
        self._small: deque[Chunk] = deque()
        self._bulk: deque[Chunk] = deque()
        self._wake = threading.Condition()
        self._generations = None
        if isinstance(engine, SteppedEngine):
            self._generations = Generations(engine, max(self.budget // _PREFILL_SHARE, 1), self._notify)
        self._closed = False
        self._share = TimeShare()
        self._awaited, self._awaited_until = 0, 0.0  # small calls
        self.died: Future[BaseException] = Future()  # gets the cause, if the engine can run nothing more
        metrics.QUEUED.set_function(self._queued)
        metrics.RESULTS.set_function(lambda: self.results.leased)
        metrics.CACHE.source = engine.cache_info
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    def run(self, items: Iterable[Item | list[Item]], usage: Usage) -> AsyncGenerator[list[Output]]:
        """The items' outputs in order, a message's worth at a time. Those in a list stay in one batch.

        An output with many states comes as several, by position. Closing the generator withdraws what is left.
        """
        chunks = cut_into_chunks(items, usage, self.engine, self.budget, self.results.chunk_bytes)
        return Delivery(self.results, chunks, self._submit).outputs()

    async def generate(self, generation: Generation, usage: Usage) -> AsyncGenerator[SampledToken]:
        """Sets the usage's `computed_tokens`."""
        token_bytes = 256 + 32 * len(generation.sample.probes) + 8 * len(generation.case)
        backlog = max(self._backlog_bytes // (token_bytes + 128 * (generation.sample.logprobs or 0)), 16)
        if self._generations:
            async with aclosing(self._generations.generate(generation, usage, backlog)) as tokens:
                async for token in tokens:
                    yield token
        elif isinstance(self.engine, SelfDrivenEngine):
            async with aclosing(self.engine.generate(generation, backlog)) as tokens:
                async for token in tokens:
                    metrics.COMPUTED.inc(work := 1 if usage.computed_tokens else len(generation.prompt))
                    usage.computed_tokens += work
                    yield token

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify()
        self._thread.join()

    def _queued(self) -> float:
        return sum(chunk.work for chunk in (*self._small.copy(), *self._bulk.copy()) if not chunk.result.cancelled())

    def _submit(self, chunk: Chunk, whole_call: bool) -> None:
        with self._wake:
            chunk.queued_at = time.monotonic()
            (self._small if whole_call and chunk.work <= self.budget / 2 else self._bulk).append(chunk)
            self._wake.notify()

    def _notify(self) -> None:
        with self._wake:
            self._wake.notify()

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
                    self._run_bulk()
        except BaseException as error:
            self.died.set_result(error.__cause__ or error)

    def _urgent(self) -> bool:
        return bool(self._small) or self._generating()

    def _generating(self) -> bool:
        return self._generations is not None and self._generations.have_work()

    def _all_here(self) -> bool:
        """Callers in a loop come back together. Without a short wait, the first of them would get a pass to itself."""
        other_work = self._bulk or self._generating() or self._closed
        return bool(other_work) or len(self._small) >= self._awaited or self._queued() >= self.budget

    def _run_bulk(self) -> None:
        """One batch, and each that the engine has asked for meanwhile in order to plan ahead."""
        if self._generations:  # one that found too little room beside the last batch must not lose it to this one
            self._generations.share_room()
        taken = self._take(self._bulk)

        def following() -> list[Item]:
            taken.extend(() if self._urgent() else self._take(self._bulk))
            return [item for chunk in taken for item in chunk.items]

        while taken:
            batch, taken = taken, []
            self._run(batch, interruptible=True, following=following)

    def _run_urgent(self) -> None:
        start = time.monotonic()
        steps = self._generations.next_steps() if self._generations else {}
        self._run([*self._take(self._small), *steps], interruptible=False)
        if self._generations:
            self._generations.advance(steps)
        self._share.count_urgent(start, time.monotonic())

    def _check_engine(self, error: Exception) -> None:
        """After some faults, such as CUDA's, everything fails until the process ends."""
        if not isinstance(error, SteerlineError) and not is_alive(self.engine):
            raise _Dead from error

    def _take(self, lane: deque[Chunk]) -> list[Chunk]:
        batch: list[Chunk] = []
        cost, results = 0.0, 0
        while lane and (
            not batch
            or (cost + lane[0].work <= self.budget and results + lane[0].result_bytes <= self.results.largest_item)
        ):
            chunk = lane.popleft()
            if not chunk.result.cancelled():
                batch.append(chunk)
                cost, results = cost + chunk.work, results + chunk.result_bytes
                chunk.usage.queue_seconds += time.monotonic() - max(chunk.queued_at, chunk.usage.served_until)
        return batch

    def _run(self, batch: list[Chunk], interruptible: bool, following: Following = tuple) -> None:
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
            outputs, work = compute(self.engine, [item for chunk in batch for item in chunk.items], pause, following)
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
                self._awaited = sum(not chunk.items[0].stream for chunk in batch) + len(self._small)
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
