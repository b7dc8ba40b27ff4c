"""Where a task's rows go: memory, folders of shards, one file, or a folder on the server's disk."""

import asyncio
import shutil
import warnings
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, aclosing, closing
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa

from steerline import wire
from steerline.runner.generations import AT_ONCE
from steerline.runner.in_flight import Advance, run_pieces
from steerline.runner.task import Task
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.files import in_thread
from steerline_data.specs import GenerateSpec, RunSpec
from steerline_data.store.folder import Store, check_folder
from steerline_data.store.manifest import Kind, Manifest, has_shards
from steerline_data.store.shards import write_shard
from steerline_data.store.single_file import join_shards, work_folder

Targets = Mapping[Kind, tuple[Path, Manifest]]
Fill = Callable[[Task[RunSpec], Targets, Sequence[range], int], Awaitable[None]]  # the missing shards, the rows done


async def to_memory(task: Task[RunSpec]) -> dict[Kind, pa.Table]:
    parts: dict[range, list[tuple[Kind, pa.Table]]] = {rows: [] for rows, _ in task.batches(task.rows)}

    async def gather(rows: range, advance: Advance) -> None:
        parts[rows] = [part async for part in task.tables(rows, advance)]

    await run_pieces(task, list(parts), gather, len(task.skipped))
    tables = defaultdict(list)
    for kind, table in chain.from_iterable(parts.values()):
        tables[kind].append(table)
    return {kind: pa.concat_tables(its) for kind, its in tables.items()}


async def to_folders(task: Task[RunSpec], folders: Mapping[Kind, Path], fill: Fill) -> None:
    """Has `fill` write the shards that the folders lack. If any folder is refused, none is touched."""
    for kind, folder in folders.items():
        check_folder(folder, task.manifest(kind))
    with ExitStack() as opened:
        stores: dict[Kind, Store] = {}

        def open_stores() -> None:  # which reads the finished shards through
            for kind, folder in folders.items():
                store = Store(folder, task.manifest(kind))
                stores[kind] = opened.enter_context(closing(store))

        await in_thread(open_stores)
        missing = sorted({rows for store in stores.values() for rows in store.missing()}, key=lambda rows: rows.start)
        done = len(task.rows) - sum(map(len, missing))
        task.report(done)
        await fill(task, {kind: (store.folder, store.manifest) for kind, store in stores.items()}, missing, done)
        for store in stores.values():
            store.finish()
        task.report(len(task.rows))


async def write_shards(task: Task[RunSpec], targets: Targets, missing: Sequence[range], done: int) -> None:
    """The `Fill` of this process. Writing a shard again is harmless."""

    async def write(rows: range, advance: Advance) -> None:
        with ExitStack() as stack:
            files = {
                kind: stack.enter_context(write_shard(folder, rows, manifest, task.shard_hash(rows)))
                for kind, (folder, manifest) in targets.items()
            }
            async with aclosing(task.tables(rows, advance)) as tables:
                async for kind, table in tables:
                    await in_thread(files[kind].write, table)
            await in_thread(stack.pop_all().close)

    # A call holds one generation, and the server batches those that run together.
    at_once = (2 if task.spec.cases else AT_ONCE) if isinstance(task.spec, GenerateSpec) else 1
    await run_pieces(task, missing, write, done, at_once)


async def to_file(task: Task[RunSpec], kind: Kind, out: Path) -> None:
    """`out` appears when it is whole. Until then its rows gather in a folder beside it, which resumes."""
    folder = work_folder(out)
    await to_folders(task, {kind: folder}, partial(_fill_work_folder, folder))
    if aside := await asyncio.to_thread(join_shards, out):
        warnings.warn(f"{out} held other results, which are now in {aside}", stacklevel=1)


async def _fill_work_folder(
    folder: Path, task: Task[RunSpec], targets: Targets, missing: Sequence[range], done: int
) -> None:
    try:
        await write_shards(task, targets, missing, done)
    except BaseException:
        if has_shards(folder):
            warnings.warn(f"the finished rows are kept in {folder}, and the same command resumes", stacklevel=1)
        else:
            shutil.rmtree(folder, ignore_errors=True)
        raise


async def to_server(task: Task[RunSpec], name: str) -> None:
    if task.connection.replicas > 1:
        raise SteerlineError("a dump on a server's own disk takes one server; for several replicas, write to a folder")
    header = pb.DumpHeader(
        name=name, capture=task.request(), rows=len(task.rows), input_hash=task.input_hash, skipped=task.skipped
    )
    labels = task.source.labels
    label_bytes = (
        {} if labels is None else {at: len(str(row).encode()) + 64 for at, row in enumerate(labels.to_pylist())}
    )

    # grpc.aio replaces the status of a call that fails during a write, so we write only while the server listens.
    attempts: list[asyncio.Semaphore] = []
    runs = [rows for rows, _ in task.batches(task.rows, label_bytes)]  # here, where an error reaches the caller

    async def messages() -> AsyncIterator[pb.DumpRequest]:
        attempts.append(ready := asyncio.Semaphore(0))
        yield pb.DumpRequest(header=header)
        for rows, prompts in (batch for run in runs for batch in task.batches(run)):
            theirs = b"" if labels is None else wire.table_bytes(labels.take(list(rows)))
            await ready.acquire()
            yield pb.DumpRequest(prompts=pb.DumpPrompts(prompts=prompts, labels=theirs))

    async def call() -> None:
        try:
            async with aclosing(task.stream("Dump", messages)) as replies:
                async for reply in replies:
                    if reply.ready:
                        attempts[-1].release()
                    else:
                        task.report(reply.prompts_done)
        finally:
            for ready in attempts:  # so that a failed call's writer does not wait for ever
                ready.release()

    await task.connection.retry(call)
