"""Dealing a job's shards out to the workers, while the command keeps the folder's manifest."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import count

import ray

from steerline.on_ray.pool import Actor, WorkerPool
from steerline.on_ray.shared_input import SharedInput
from steerline.on_ray.worker import ExaminedShard, Worker, WorkOrder
from steerline.runner.corpus import SeenIds
from steerline.runner.folders import FolderJob, Stores, Targets, admit, fill_by_blocks, targets_of
from steerline.runner.padding import PaddingWatch
from steerline.runner.task import Task
from steerline_data.errors import SteerlineError
from steerline_data.specs import RunSpec


async def fill_on_workers(pool: WorkerPool, job: FolderJob, stores: Stores) -> int:
    """Has the workers write what the stores lack, and returns the number of the input's rows.

    They read a streamed input themselves, if all of them see its files. Otherwise the command reads, and sends rows.
    """
    if job.corpus.streamed:
        pool.grow()
        shared = SharedInput.of(job.corpus)
        if shared and await _all_see(pool, shared):
            with closing(SeenIds()) as seen:
                return await _SharedReading(pool, job, stores, shared, seen).run()
    return await fill_by_blocks(job, stores, write=partial(_send_shards, pool))


async def _all_see(pool: WorkerPool, shared: SharedInput) -> bool:
    return all(await asyncio.gather(*(pool.call(actor, Worker.sees, shared) for actor in pool.actors)))


async def _send_shards(
    pool: WorkerPool, task: Task[RunSpec], targets: Targets, shards: Sequence[range], rows_done: int
) -> None:
    """Sends each shard's rows to a worker that is idle, which writes the shard."""
    order = ray.put(WorkOrder.of(task, targets))
    waiting = iter(shards)

    async def work(_: Actor) -> None:
        nonlocal rows_done
        for rows in waiting:
            too_long = {row: task.too_long[row] for row in rows if row in task.too_long}
            tokens = task.encodings.of_rows(rows) if task.encodings else {}
            await pool.call_idle(Worker.write, order, task.block.take(rows), too_long, tokens)
            rows_done += len(rows)
            task.report(rows_done)

    await pool.on_every_worker(work, wanted=len(shards))


class _SharedReading:
    """A job in which each worker reads, checks and writes its own shards.

    Shards are examined at once but admitted in the order of their rows, so that a fault is found where one machine
    would find it.
    """

    def __init__(self, pool: WorkerPool, job: FolderJob, stores: Stores, shared: SharedInput, seen: SeenIds) -> None:
        self._pool = pool
        self._job = job
        self._stores = stores
        self._seen = seen
        self._shared = shared
        self._order = ray.put(WorkOrder.of(job.task, targets_of(stores), shared))
        self._padding = PaddingWatch(job.task.info.pad_tokens, job.task.block.unmasked)
        self._shard_rows = next(iter(stores.values())).manifest.shard_rows
        self._first_rows = count(0, self._shard_rows)  # of the shards that no worker has taken
        self._may_be_admitted = defaultdict[int, asyncio.Event](asyncio.Event)  # by a shard's first row
        self._may_be_admitted[0].set()
        self._rows_done = 0
        self._input_rows: int | None = None  # known once the last shard is admitted
        self._failure: SteerlineError | None = None

    async def run(self) -> int:
        """Returns the number of the input's rows."""
        await self._pool.on_every_worker(self._work, suits=self._sees_the_input)
        if self._failure:
            raise self._failure
        assert self._input_rows is not None
        return self._input_rows

    async def _sees_the_input(self, actor: Actor) -> bool:
        return await self._pool.call(actor, Worker.sees, self._shared)

    async def _work(self, actor: Actor) -> None:
        while self._input_rows is None and not self._failure:
            shard = await self._take_shard(actor)
            if shard is None:
                return
            if shard.is_lacking and len(shard.skipped) < len(shard.rows):
                await self._pool.call(actor, Worker.write_examined, self._order, shard.rows, shard.too_long)
            self._rows_done += len(shard.rows)
            if self._job.task.progress:
                self._job.task.progress(self._rows_done, self._input_rows)

    async def _take_shard(self, actor: Actor) -> ExaminedShard | None:
        """Returns the next shard, examined and admitted. Returns None past the input's end, and after a fault."""
        first_row = next(self._first_rows)
        rows = range(first_row, first_row + self._shard_rows)
        examining = asyncio.create_task(
            self._pool.call(actor, Worker.examine, self._order, rows, self._job.skip_too_long)
        )
        try:
            await asyncio.wait([examining])  # which keeps its error for the shard's turn
            await self._may_be_admitted[rows.start].wait()
            shard = examining.result()
            if shard is None or self._failure:
                return None
            await self._admit(actor, shard)
            return shard
        except SteerlineError as error:
            self._failure = self._failure or error  # the other workers finish the shards that they have begun
            return None
        finally:
            examining.cancel()
            self._may_be_admitted.pop(rows.start, None)
            self._may_be_admitted[rows.stop].set()

    async def _admit(self, actor: Actor, shard: ExaminedShard) -> None:
        """Makes the checks that need all earlier shards, and records this one in the manifests."""
        if repeated := self._seen.add(shard.ids):
            row_name = await self._pool.call(actor, Worker.name_of_row, self._order, repeated.row)
            raise repeated.error(row_name)
        self._padding.check(shard.unmasked)
        if shard.is_lacking:
            await admit(self._stores, shard.rows, shard.skipped)
        if shard.is_last:
            self._input_rows = shard.rows.stop
