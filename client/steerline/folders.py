"""Running a job into folders of shards, on the caller's disk or the server's."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, aclosing, closing
from functools import partial
from pathlib import Path

from steerline import wire
from steerline.job import Job, Kind
from steerline.v1 import steerline_pb2 as pb
from steerline_data.files import in_thread
from steerline_data.store import Manifest, Store, shard_path, table_file

Targets = Mapping[Kind, tuple[Path, Manifest]]
Fill = Callable[[Job, Targets, Sequence[range], int], Awaitable[None]]  # the missing shards, and the rows done


async def write_folders(job: Job, folders: Mapping[Kind, str | os.PathLike[str]], fill: Fill) -> None:
    """Has `fill` write the shards that the folders lack."""
    with ExitStack() as opened:
        stores: dict[Kind, Store] = {}

        def open_stores() -> None:  # which reads the finished shards through
            for kind, out in folders.items():
                stores[kind] = opened.enter_context(closing(Store(out, job.manifest(kind))))

        await in_thread(open_stores)
        missing = sorted({rows for store in stores.values() for rows in store.missing()}, key=lambda rows: rows.start)
        done = len(job.prompts) - sum(map(len, missing))
        job.report(done)
        await fill(job, {kind: (store.folder, store.manifest) for kind, store in stores.items()}, missing, done)
        for store in stores.values():
            store.finish()
        job.report(len(job.prompts))


async def write_shards(job: Job, targets: Targets, missing: Sequence[range], done: int) -> None:
    """Writing a shard again is harmless."""

    async def write(rows: range) -> None:
        with ExitStack() as stack:
            files = {
                kind: stack.enter_context(table_file(shard_path(folder, rows), manifest))
                for kind, (folder, manifest) in targets.items()
            }
            async with aclosing(job.tables(rows, done)) as tables:
                async for kind, table in tables:
                    await in_thread(files[kind].write, table)
            await in_thread(stack.pop_all().close)

    for rows in missing:
        await job.connection.riding_out(partial(write, rows))
        done += len(rows)


async def write_on_server(job: Job, name: str) -> None:
    rows = range(len(job.prompts))
    header = pb.DumpHeader(
        name=name, capture=job.request(), rows=len(rows), input_hash=job.input_hash, skipped=job.skipped
    )
    label_bytes = [] if job.labels is None else [len(str(row).encode()) + 64 for row in job.labels.to_pylist()]

    # grpc.aio replaces the status of a call that fails during a write, so we write only while the server listens.
    attempts: list[asyncio.Semaphore] = []

    async def messages() -> AsyncIterator[pb.DumpRequest]:
        attempts.append(ready := asyncio.Semaphore(0))
        yield pb.DumpRequest(header=header)
        for first, prompts in job.batches(rows, max(label_bytes, default=0)):
            labels = b"" if job.labels is None else wire.table_bytes(job.labels.slice(first, len(prompts)))
            await ready.acquire()
            yield pb.DumpRequest(prompts=pb.DumpPrompts(prompts=prompts, labels=labels))

    async def call() -> None:
        try:
            async with aclosing(job.stream("Dump", messages)) as replies:
                async for reply in replies:
                    if reply.ready:
                        attempts[-1].release()
                    else:
                        job.report(reply.prompts_done)
        finally:
            for ready in attempts:  # so that a failed call's writer does not wait for ever
                ready.release()

    await job.connection.riding_out(call)
