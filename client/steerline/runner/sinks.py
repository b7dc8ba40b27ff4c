"""Where a task's rows go, other than a folder of the caller's: memory, one file, or a folder on the server's disk."""

import asyncio
import shutil
import warnings
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path

import pyarrow as pa

from steerline import wire
from steerline.runner.corpus import Corpus
from steerline.runner.folders import FolderJob, Targets, fill_by_blocks, fill_folders, write_shards
from steerline.runner.in_flight import Advance, run_pieces
from steerline.runner.task import Task
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.specs import RunSpec
from steerline_data.store.manifest import Kind, has_shards
from steerline_data.store.results import Results, to_frame
from steerline_data.store.single_file import join_shards, work_folder

_LABEL_OVERHEAD_BYTES = 64  # what a row's labels may take in a message, beyond their text


async def to_memory(task: Task[RunSpec]) -> dict[Kind, pa.Table]:
    """Returns the task's table of each kind, in the order of the input."""
    pieces = [rows for rows, _ in task.batches(task.rows)]
    replies: dict[range, list[tuple[Kind, pa.Table]]] = {}

    async def gather(rows: range, advance: Advance) -> None:
        replies[rows] = [reply async for reply in task.tables(rows, advance)]

    await run_pieces(task, pieces, gather, rows_done=len(task.skipped))
    tables_by_kind = defaultdict(list)
    for rows in pieces:
        for kind, table in replies[rows]:
            tables_by_kind[kind].append(table)
    return {kind: pa.concat_tables(tables) for kind, tables in tables_by_kind.items()}


async def to_states(task: Task[RunSpec]) -> Results:
    """Returns a capture's states in memory and, if its prompts have choices, their scores."""
    tables = await to_memory(task)
    manifest = task.manifest("dump").model_copy(update={"complete": True})
    scores = to_frame(tables["score"]) if "score" in tables else None
    return Results(manifest, tables["dump"], scores)


async def to_file(task: Task[RunSpec], kind: Kind, out: Path) -> None:
    """Writes a checked task's table to `out`. Until it is whole, its rows gather in a folder that resumes."""
    folder = work_folder(out)

    async def write(block_task: Task[RunSpec], targets: Targets, shards: Sequence[range], rows_done: int) -> None:
        try:
            await write_shards(block_task, targets, shards, rows_done)
        except BaseException:
            _keep_if_begun(folder)
            raise

    job = FolderJob(task, Corpus.whole(task.block), {kind: folder})
    await fill_folders(job, partial(fill_by_blocks, write=write))
    if aside := await asyncio.to_thread(join_shards, out):
        warnings.warn(f"{out} held other results, which are now in {aside}", stacklevel=1)


def _keep_if_begun(folder: Path) -> None:
    """Says where a failed job's rows are, or removes its work folder if it has none."""
    if has_shards(folder):
        warnings.warn(f"the finished rows are kept in {folder}, and the same command resumes", stacklevel=1)
    else:
        shutil.rmtree(folder, ignore_errors=True)


async def to_server(task: Task[RunSpec], name: str) -> None:
    """Has the server write a checked capture to the folder `name` under its --data-dir."""
    if task.connection.replicas > 1:
        raise SteerlineError("a dump on a server's own disk takes one server; for several replicas, write to a folder")
    header = pb.DumpHeader(
        name=name, capture=task.capture_request(), rows=len(task.rows), input_hash=task.input_hash, skipped=task.skipped
    )
    labels = task.block.labels
    # The rows are cut here and not in `messages`, where an error would not reach the caller.
    pieces = [rows for rows, _ in task.batches(task.rows, _label_bytes(labels))]
    # grpc.aio replaces the status of a call that fails during a write, so we write only while the server listens.
    # Each attempt at the call has a semaphore, which counts the messages that the server has asked for.
    asked_for: list[asyncio.Semaphore] = []

    async def messages() -> AsyncIterator[pb.DumpRequest]:
        server_is_ready = asyncio.Semaphore(0)
        asked_for.append(server_is_ready)
        yield pb.DumpRequest(header=header)
        for piece in pieces:
            for rows, prompts in task.batches(piece):
                encoded_labels = b"" if labels is None else wire.table_bytes(labels.take(list(rows)))
                await server_is_ready.acquire()
                yield pb.DumpRequest(prompts=pb.DumpPrompts(prompts=prompts, labels=encoded_labels))

    async def call() -> None:
        try:
            async with aclosing(task.stream("Dump", messages)) as replies:
                async for reply in replies:
                    if reply.ready:
                        asked_for[-1].release()
                    else:
                        task.report(reply.prompts_done)
        finally:
            for semaphore in asked_for:  # so that a failed call's writer does not wait for ever
                semaphore.release()

    await task.connection.retry(call)


def _label_bytes(labels: pa.Table | None) -> dict[int, int]:
    """Returns the most that each row's labels take in a message, by row."""
    if labels is None:
        return {}
    return {row: len(str(record).encode()) + _LABEL_OVERHEAD_BYTES for row, record in enumerate(labels.to_pylist())}
