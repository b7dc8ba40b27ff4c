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
from steerline_server.engines.base import Engine, Following, SelfDrivenEngine, SteppedEngine, nothing_follows
from steerline_server.engines.generation import Generation, SampledToken
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.limits import Limits
from steerline_server.scheduling.batch import compute
from steerline_server.scheduling.chunks import Chunk, Usage, cut_into_chunks
from steerline_server.scheduling.delivery import Delivery, ResultBudget
from steerline_server.scheduling.generations import Generations
from steerline_server.scheduling.time_share import TimeShare

_PATIENCE = 0.1  # how long to wait for a small batch's callers to call again, as a share of the time that it took
_PREFILL_DIVISOR = 8  # a step of the generations prefills at most the token budget over this
_LEAST_BACKLOG = 16  # tokens that may always wait for a generation's reader


class _Abandoned(Exception):
    """Every caller of the running batch has gone."""


class _Dead(BaseException):
    """The engine can run nothing more. This is no `Exception`, so that no handler gives it to just one caller."""


class Scheduler:
    def __init__(self, engine: Engine, limits: Limits, batch_tokens: int | None = None) -> None:
        self.engine = engine
        self.budget = batch_tokens or engine.batch_tokens  # in tokens, for one batch
        self.results = ResultBudget(limits.result_bytes, limits.streams + limits.queued_calls)
        self._backlog_bytes = limits.result_bytes // (2 * limits.streams)  # of one generation's unread tokens
        self._small: deque[Chunk] = deque()
        self._bulk: deque[Chunk] = deque()
        self._wake = threading.Condition()
        self._generations = None
        if isinstance(engine, SteppedEngine):
            self._generations = Generations(engine, max(self.budget // _PREFILL_DIVISOR, 1), self._notify)
        self._closed = False
        self._share = TimeShare()
        # How many small calls are expected for the next urgent batch, and until when they are waited for.
        self._awaited = 0
        self._awaited_until = 0.0
        self.died: Future[BaseException] = Future()  # gets the cause, if the engine can run nothing more
        metrics.QUEUED.set_function(self._queued_work)
        metrics.RESULTS.set_function(lambda: self.results.leased)
        metrics.CACHE.source = engine.cache_info
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    def run(self, items: Iterable[Item | list[Item]], usage: Usage, bulk: bool = False) -> AsyncGenerator[list[Output]]:
        """Yields the items' outputs in order, a message's worth at a time. Items in a list stay in one batch.

        An output with a `LongResult` may come as several, in order. Closing the generator withdraws what is left.
        With `bulk`, the items are one step of a long job, and never count as a small call however few they are.
        """
        chunks = cut_into_chunks(items, usage, self.engine.costs, self.budget, self.results.chunk_bytes)

        def submit(chunk: Chunk, is_only_chunk: bool) -> None:
            self._submit(chunk, whole_call=is_only_chunk and not bulk)

        return Delivery(self.results, chunks, submit).outputs()

    async def generate(self, generation: Generation, usage: Usage) -> AsyncGenerator[SampledToken]:
        """Yields the generation's tokens, and sets the usage's `computed_tokens`."""
        backlog = max(self._backlog_bytes // generation.token_bytes, _LEAST_BACKLOG)
        if self._generations:
            async with aclosing(self._generations.generate(generation, usage, backlog)) as tokens:
                async for token in tokens:
                    yield token
        elif isinstance(self.engine, SelfDrivenEngine):
            async with aclosing(self.engine.generate(generation, backlog)) as tokens:
                async for token in tokens:
                    is_first = usage.computed_tokens == 0
                    work = len(generation.prompt) if is_first else 1
                    metrics.COMPUTED.inc(work)
                    usage.computed_tokens += work
                    yield token

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify()
        self._thread.join()

    def _queued_work(self) -> float:
        chunks = (*self._small.copy(), *self._bulk.copy())  # copies, since another thread may change the lanes
        return sum(chunk.work for chunk in chunks if not chunk.result.cancelled())

    def _submit(self, chunk: Chunk, whole_call: bool) -> None:
        with self._wake:
            chunk.queued_at = time.monotonic()
            if whole_call and chunk.work <= self.budget / 2:
                self._small.append(chunk)
            else:
                self._bulk.append(chunk)
            self._wake.notify()

    def _notify(self) -> None:
        with self._wake:
            self._wake.notify()

    def _serve(self) -> None:
        try:
            while True:
                with self._wake:
                    self._wake.wait_for(lambda: self._has_urgent_work() or self._bulk or self._closed)
                    self._wake.wait_for(self._done_waiting, self._awaited_until - time.monotonic())
                if self._closed:
                    return
                if self._has_urgent_work() and (not self._bulk or self._share.may_cut_in(time.monotonic())):
                    self._run_urgent()
                else:
                    self._run_bulk()
        except BaseException as error:
            self.died.set_result(error.__cause__ or error)

    def _has_urgent_work(self) -> bool:
        return bool(self._small) or self._generating()

    def _generating(self) -> bool:
        return self._generations is not None and self._generations.have_work()

    def _done_waiting(self) -> bool:
        """Says whether the wait for more small calls can end.

        Callers in a loop come back together. Without a short wait, the first of them would get a pass to itself.
        """
        other_work = self._bulk or self._generating() or self._closed
        return bool(other_work) or len(self._small) >= self._awaited or self._queued_work() >= self.budget

    def _run_bulk(self) -> None:
        """Runs one batch, and each that the engine has asked for meanwhile in order to plan ahead."""
        # A generation that found too little room beside the last batch must not lose it to this one.
        if self._generations:
            self._generations.share_room()
        taken = self._take(self._bulk)

        def following() -> list[Item]:
            if not self._has_urgent_work():
                taken.extend(self._take(self._bulk))
            return [item for chunk in taken for item in chunk.items]

        while taken:
            batch = taken
            taken = []
            self._run(batch, interruptible=True, following=following)

    def _run_urgent(self) -> None:
        start = time.monotonic()
        steps = self._generations.next_steps() if self._generations else {}
        self._run([*self._take(self._small), *steps], interruptible=False)
        if self._generations:
            self._generations.advance(steps)
        self._share.count_urgent(start, time.monotonic())

    def _check_engine(self, error: Exception) -> None:
        """Raises `_Dead` if the error has ruined the engine. After some faults, such as CUDA's, everything fails."""
        if not isinstance(error, SteerlineError) and not self.engine.is_alive():
            raise _Dead from error

    def _take(self, lane: deque[Chunk]) -> list[Chunk]:
        """Takes the lane's first chunk, and as many more as fit a batch with it."""
        batch: list[Chunk] = []
        work = 0.0
        result_bytes = 0
        while lane:
            chunk = lane[0]
            fits = work + chunk.work <= self.budget and result_bytes + chunk.result_bytes <= self.results.largest_item
            if batch and not fits:
                break
            lane.popleft()
            if chunk.result.cancelled():
                continue
            batch.append(chunk)
            work += chunk.work
            result_bytes += chunk.result_bytes
            chunk.usage.queue_seconds += time.monotonic() - max(chunk.queued_at, chunk.usage.served_until)
        return batch

    def _run(self, batch: list[Chunk], interruptible: bool, following: Following = nothing_follows) -> None:
        """Runs the chunks as one batch or, if that fails, one by one, so that only the caller at fault fails."""
        if not batch:
            return
        try:
            self._run_together(batch, interruptible, following)
            return
        except _Abandoned:
            return
        except Exception as error:
            if len(batch) == 1:
                self._check_engine(error)
                with suppress(InvalidStateError):  # cancelled meanwhile
                    batch[0].result.set_exception(error)
                return
        for chunk in batch:  # out of the `except`, whose traceback holds the batch's tensors
            self._run([chunk], interruptible)

    def _run_together(self, batch: list[Chunk], interruptible: bool, following: Following) -> None:
        interrupted_seconds = 0.0

        def pause() -> None:
            nonlocal interrupted_seconds
            if self._closed or all(chunk.result.cancelled() for chunk in batch):
                raise _Abandoned
            if interruptible and self._has_urgent_work():
                now = time.monotonic()
                if self._share.may_cut_in(now):
                    self._run_urgent()
                    interrupted_seconds += time.monotonic() - now

        start = time.monotonic()
        items = [item for chunk in batch for item in chunk.items]
        computed = compute(self.engine, items, pause, following)
        end = time.monotonic()
        if not interruptible:  # counted before the answers go out, or a quick caller would count twice
            small_calls = sum(chunk.items[0].stream is None for chunk in batch)
            self._awaited = small_calls + len(self._small)
            self._awaited_until = end + _PATIENCE * (end - start)
        _hand_out(batch, computed, end - start - interrupted_seconds)


def _hand_out(batch: list[Chunk], computed: BatchOutput, seconds: float) -> None:
    """Gives each chunk its outputs, and charges its call with a share of the batch's work."""
    metrics.BATCH.observe(computed.work)
    metrics.COMPUTED.inc(computed.work)
    metrics.SAVED.inc(max(sum(chunk.tokens for chunk in batch) - computed.work, 0))
    estimated_work = sum(chunk.work for chunk in batch)
    outputs = iter(computed.outputs)
    for chunk in batch:
        chunk.usage.tokens += chunk.tokens
        chunk.usage.compute_seconds += seconds
        chunk.usage.served_until = time.monotonic()
        chunk.usage.computed_tokens += computed.work * chunk.work / estimated_work
        chunk_outputs = list(islice(outputs, len(chunk.items)))
        with suppress(InvalidStateError):  # cancelled meanwhile
            chunk.result.set_result(chunk_outputs)
