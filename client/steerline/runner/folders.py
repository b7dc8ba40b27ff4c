"""The one road from an input to folders of shards.

    open the folders -> for each block: find the shards that they lack, check the rows, write those shards -> finish

A list is an input of one block. Its manifest names the rows that are skipped, so that block is checked before any
folder is opened. A streamed input's blocks are each checked in their turn, unless their shards are all there.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, replace
from pathlib import Path

from steerline.runner import checks
from steerline.runner.block import PromptBlock
from steerline.runner.corpus import Corpus
from steerline.runner.generations import AT_ONCE
from steerline.runner.in_flight import Advance, run_pieces
from steerline.runner.padding import PaddingWatch
from steerline.runner.task import Task
from steerline_data.files import in_thread
from steerline_data.specs import GenerateSpec, RunSpec
from steerline_data.store.folder import Store, check_folder, lacking_shards
from steerline_data.store.manifest import Kind, Manifest
from steerline_data.store.shards import write_shard


@dataclass(frozen=True)
class FolderJob:
    """A job whose tables go to folders, one for each kind."""

    task: Task[RunSpec]  # on the corpus's first block, and checked already unless the corpus is streamed
    corpus: Corpus
    folders: Mapping[Kind, Path]
    skip_too_long: bool = False

    @classmethod
    async def begin(
        cls, task: Task[RunSpec], corpus: Corpus, folders: Mapping[Kind, Path], skip_too_long: bool
    ) -> "FolderJob":
        """Returns the job of a task that has not been checked. An input in hand is checked here, whole."""
        if corpus.streamed:
            task = replace(task, block=replace(task.block, streamed=True))
        else:
            task = await checks.check_rows(task, skip_too_long)
        return cls(task, corpus, folders, skip_too_long)


@dataclass(frozen=True)
class Target:
    """A folder as a writer of its shards needs it, who may be in another process than its `Store`."""

    folder: Path
    manifest: Manifest
    columns: list[str] | None = None  # where the folder was begun with fewer than the task gives
    staging: Path | None = None  # where a writer on another machine puts a shard until it is whole


Stores = Mapping[Kind, Store]
Targets = Mapping[Kind, Target]
# Writes all that the stores lack, and returns the number of the input's rows.
Fill = Callable[[FolderJob, Stores], Awaitable[int]]
# Writes some shards of one block. It is given the rows of each, and how many of the input's rows are done.
WriteShards = Callable[[Task[RunSpec], Targets, Sequence[range], int], Awaitable[None]]


async def fill_folders(job: FolderJob, fill: Fill) -> Manifest:
    """Opens the job's folders, has `fill` write what they lack, and finishes them. Returns the first's manifest."""
    with ExitStack() as opened:
        stores = await in_thread(_open_stores, job, opened)
        input_rows = await fill(job, stores)
        for store in stores.values():
            await in_thread(store.finish_at, input_rows)
    if job.task.progress:
        job.task.progress(input_rows, input_rows)
    return next(iter(stores.values())).manifest


def _open_stores(job: FolderJob, opened: ExitStack) -> Stores:
    """Returns a store for each folder, which `opened` will close. If any folder is refused, none is touched."""
    manifests = {kind: job.task.manifest(kind) for kind in job.folders}
    for kind, folder in job.folders.items():
        check_folder(folder, manifests[kind])
    return {kind: opened.enter_context(closing(Store(folder, manifests[kind]))) for kind, folder in job.folders.items()}


async def write_shards(task: Task[RunSpec], targets: Targets, shards: Sequence[range], rows_done: int) -> None:
    """Runs the shards' rows and writes them, from this process. Writing a shard again is harmless."""

    async def write(rows: range, advance: Advance) -> None:
        with ExitStack() as open_files:
            files = {}
            for kind, target in targets.items():
                shard = write_shard(target.folder, rows, target.manifest, task.shard_hash(rows), target.staging)
                files[kind] = open_files.enter_context(shard)
            async with aclosing(task.tables(rows, advance)) as tables:
                async for kind, table in tables:
                    await in_thread(files[kind].write, table.select(targets[kind].columns or table.column_names))
            await in_thread(open_files.pop_all().close)

    await run_pieces(task, shards, write, rows_done, _shards_at_once(task.spec))


def _shards_at_once(spec: RunSpec) -> int:
    """Returns how many shards it takes to fill a server's batches, where each generation is a call of its own."""
    if not isinstance(spec, GenerateSpec):
        return 1
    if spec.cases:
        return 2  # each holds a batch of generations, and the second fills the places that the first's leave
    return AT_ONCE  # each holds one generation


@dataclass(frozen=True)
class _ReadyBlock:
    task: Task[RunSpec]  # on the block's rows, and checked if any shard is lacking
    lacking: list[range]  # the rows of each of its shards that a folder lacks


async def fill_by_blocks(job: FolderJob, stores: Stores, write: WriteShards = write_shards) -> int:
    """Reads the input in this process, and returns the number of its rows. A block is checked while the last runs."""
    padding = PaddingWatch(job.task.info.pad_tokens, job.task.block.unmasked)
    input_rows = 0
    with closing(job.corpus.blocks()) as blocks:
        upcoming = asyncio.create_task(_next_block(job, stores, blocks, padding))
        try:
            while block := await upcoming:
                task = block.task
                input_rows = task.rows.stop
                if block.lacking:
                    await admit(stores, task.rows, task.skipped)
                upcoming = asyncio.create_task(_next_block(job, stores, blocks, padding))
                shards = [rows for rows in block.lacking if not all(row in task.skipped for row in rows)]
                rows_done = input_rows - sum(map(len, shards))
                task.report(rows_done)
                await write(task, targets_of(stores), shards, rows_done)
        finally:
            upcoming.cancel()
            await asyncio.gather(upcoming, return_exceptions=True)
    return input_rows


async def _next_block(
    job: FolderJob, stores: Stores, blocks: Iterator[PromptBlock], padding: PaddingWatch
) -> _ReadyBlock | None:
    """Reads the next block and makes it ready to run. Returns None at the input's end."""
    block = await in_thread(lambda: next(blocks, None))
    if block is None:
        return None
    task = replace(job.task, block=block) if job.corpus.streamed else job.task
    lacking = await in_thread(shards_to_write, task, targets_of(stores))
    if lacking and job.corpus.streamed:
        padding.check(block.unmasked)
        task = await checks.check_rows(task, job.skip_too_long)
    return _ReadyBlock(task, lacking)


def shards_to_write(task: Task[RunSpec], targets: Targets) -> list[range]:
    """Returns the rows of each of the task's shards that any of the folders lacks, in order."""
    lacking: set[range] = set()
    for target in targets.values():
        lacking.update(lacking_shards(target.folder, target.manifest, task.rows, task.shard_hash))
    return sorted(lacking, key=lambda rows: rows.start)


async def admit(stores: Stores, rows: range, skipped: Mapping[int, str]) -> None:
    """Records these rows in every folder's manifest, which must be done before their shards are written."""
    for store in stores.values():
        await in_thread(store.admit, rows, skipped)


def targets_of(stores: Stores) -> Targets:
    return {kind: Target(store.folder, store.manifest, store.columns) for kind, store in stores.items()}
