"""Dealing a job's shards out to the workers, while the command keeps the folder's manifest."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import count

import ray

from steerline.on_ray.pool import WorkerPool
from steerline.on_ray.remote_worker import RemoteWorker
from steerline.on_ray.shared_input import SharedInput
from steerline.on_ray.worker import ExaminedShard, Worker, WorkOrder
from steerline.runner.corpus import SeenIds
from steerline.runner.folders import FolderJob, Stores, Targets, admit, fill_by_blocks, targets_of
from steerline.runner.padding import PaddingWatch
from steerline.runner.task import Task
from steerline_data.errors import SteerlineError
from steerline_data.specs import RunSpec
from steerline_data.store.manifest import begun_manifest, shard_path
from steerline_data.store.staging import staging_in

_LOG = logging.getLogger("steerline")


async def gather_workers(pool: WorkerPool, job: FolderJob) -> None:
    """Starts the job's workers before its folders are opened, and refuses if one is unfit.

    They will read a streamed input themselves, if all of them see its files. Otherwise the command sends them rows.
    """
    pool.needs.folders = [folder.resolve() for folder in job.folders.values()]
    await pool.gather(wanted=_workers_wanted(job))
    pool.begin()
    shared = SharedInput.of(job.corpus) if job.corpus.streamed else None
    if shared is None:
        return
    pool.needs.input = shared  # already, for a worker that joins while the others are asked
    without_it = [str(worker) for worker in list(pool.workers) if not await pool.call(worker, Worker.sees, shared)]
    for worker in dict.fromkeys(without_it):
        _LOG.warning("The command reads the input and sends its rows, since %s lacks it or has only a copy", worker)
    if without_it:
        pool.needs.input = None


def _workers_wanted(job: FolderJob) -> int | None:
    """Returns one for each shard that is yet to be written, and at least one. A streamed job can use any number."""
    if job.corpus.streamed:
        return None
    kind, folder = next(iter(job.folders.items()))
    manifest = begun_manifest(folder) or job.task.manifest(kind)
    return max(sum(not shard_path(folder, rows).exists() for rows in manifest.shards()), 1)


async def fill_on_workers(pool: WorkerPool, job: FolderJob, stores: Stores) -> int:
    """Has the workers write what the stores lack, and returns the number of the input's rows."""
    with ExitStack() as stack:
        targets = {}
        for kind, target in targets_of(stores).items():
            folder = target.folder.resolve()  # workers start in other folders
            targets[kind] = replace(target, folder=folder, staging=stack.enter_context(staging_in(folder)))
        if shared := pool.needs.input:
            with closing(SeenIds()) as seen:
                return await _SharedReading(pool, job, stores, WorkOrder.of(job.task, targets, shared), seen).run()
        order = WorkOrder.of(job.task, targets)
        return await fill_by_blocks(job, stores, write=partial(_send_shards, pool, ray.put(order)))


async def _send_shards(
    pool: WorkerPool,
    order: "ray.ObjectRef[WorkOrder]",
    task: Task[RunSpec],
    _: Targets,
    shards: Sequence[range],
    rows_done: int,
) -> None:
    """Sends each shard's rows to a worker that is idle, which writes the shard to the order's targets.

    The block's own targets are not needed. Their manifests have since counted more rows, which no shard records.
    """
    waiting = deque(shards)

    async def send_next(worker: RemoteWorker) -> bool:
        nonlocal rows_done
        if not waiting:
            return False
        rows = waiting.popleft()
        too_long = {row: task.too_long[row] for row in rows if row in task.too_long}
        tokens = task.encodings.of_rows(rows) if task.encodings else {}
        await pool.call(worker, Worker.write, order, task.block.take(rows), too_long, tokens)
        rows_done += len(rows)
        task.report(rows_done)
        return True

    if shards:
        await pool.on_every_worker(send_next, wanted=len(shards))


class _SharedReading:
    """A job in which each worker reads, checks and writes its own shards.

    Shards are examined at once but admitted in the order of their rows, so that a fault is found where one machine
    would find it.
    """

    def __init__(self, pool: WorkerPool, job: FolderJob, stores: Stores, order: WorkOrder, seen: SeenIds) -> None:
        self._pool = pool
        self._job = job
        self._stores = stores
        self._seen = seen
        self._order = ray.put(order)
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
        await self._pool.on_every_worker(self._do_next_shard)
        if self._failure:
            raise self._failure
        assert self._input_rows is not None
        return self._input_rows

    async def _do_next_shard(self, worker: RemoteWorker) -> bool:
        """Returns False past the input's end, and after a fault."""
        if self._input_rows is not None or self._failure:
            return False
        shard = await self._take_shard(worker)
        if shard is None:
            return False
        if shard.is_lacking and len(shard.skipped) < len(shard.rows):
            await self._pool.call(worker, Worker.write_examined, self._order, shard.rows, shard.too_long)
        self._rows_done += len(shard.rows)
        if self._job.task.progress:
            self._job.task.progress(self._rows_done, self._input_rows)
        return True

    async def _take_shard(self, worker: RemoteWorker) -> ExaminedShard | None:
        """Returns the next shard, examined and admitted. Returns None past the input's end, and after a fault."""
        first_row = next(self._first_rows)
        rows = range(first_row, first_row + self._shard_rows)
        examining = asyncio.create_task(
            self._pool.call(worker, Worker.examine, self._order, rows, self._job.skip_too_long)
        )
        try:
            await asyncio.wait([examining])  # which keeps its error for the shard's turn
            await self._may_be_admitted[rows.start].wait()
            shard = examining.result()
            if shard is None or self._failure:
                return None
            await self._admit(worker, shard)
            return shard
        except SteerlineError as error:
            self._failure = self._failure or error  # the other workers finish the shards that they have begun
            return None
        finally:
            examining.cancel()
            self._may_be_admitted.pop(rows.start, None)
            self._may_be_admitted[rows.stop].set()

    async def _admit(self, worker: RemoteWorker, shard: ExaminedShard) -> None:
        """Makes the checks that need all earlier shards, and records this one in the manifests."""
        if repeated := self._seen.add(shard.ids):
            row_name = await self._pool.call(worker, Worker.name_of_row, self._order, repeated.row)
            raise repeated.error(row_name)
        self._padding.check(shard.unmasked)
        if shard.is_lacking:
            await admit(self._stores, shard.rows, shard.skipped)
        if shard.is_last:
            self._input_rows = shard.rows.stop
