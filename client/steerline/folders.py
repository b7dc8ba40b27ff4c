"""Running a job into folders of shards, on the caller's disk or the server's."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, aclosing, closing

from steerline import wire
from steerline.job import Job, Kind
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.files import in_thread
from steerline_data.store import Store


async def write_folders(job: Job, folders: Mapping[Kind, str | os.PathLike[str]]) -> None:
    """Fills in the shards that the folders lack."""
    with ExitStack() as opened:
        stores = {kind: opened.enter_context(closing(Store(out, job.manifest(kind)))) for kind, out in folders.items()}
        missing = sorted({rows for store in stores.values() for rows in store.missing()}, key=lambda rows: rows.start)
        for rows in missing:  # a prompt that is too long should not wait for its turn to be found
            await job.tokenize(rows)
        done = len(job.prompts) - sum(map(len, missing))
        job.report(done)
        for rows in missing:
            with ExitStack() as stack:
                files = {kind: stack.enter_context(store.shard(rows)) for kind, store in stores.items()}
                async with aclosing(job.tables(rows, done)) as tables:
                    async for kind, table in tables:
                        await in_thread(files[kind].write, table)
                await _check_server(job)
                await in_thread(stack.pop_all().close)
            done += len(rows)
        for store in stores.values():
            store.finish()


async def write_on_server(job: Job, name: str) -> None:
    rows = range(len(job.prompts))
    await job.tokenize(rows)
    header = pb.DumpHeader(name=name, capture=job.request(), rows=len(rows), input_hash=job.input_hash)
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

    try:
        async with aclosing(job.connection.stream("Dump", messages, job.sets)) as replies:
            async for reply in replies:
                if reply.ready:
                    attempts[-1].release()
                else:
                    job.report(reply.prompts_done)
    finally:
        for ready in attempts:  # so that a failed call's writer does not wait for ever
            ready.release()


async def _check_server(job: Job) -> None:
    now = wire.info_from_wire(await job.connection.unary("Info", pb.InfoRequest()))
    for name in ("model", "revision", "dtype", "vectors_hash"):
        if getattr(now, name) != getattr(job.info, name):
            raise SteerlineError(f"the server's {name} changed during the job; the finished shards are kept")
