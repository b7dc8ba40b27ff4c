"""A job whose input is read as it goes."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from steerline.runner import checks
from steerline.runner.corpus import Corpus
from steerline.runner.padding import PaddingWatch
from steerline.runner.sinks import Fill, Targets
from steerline.runner.task import Task
from steerline_data.files import in_thread
from steerline_data.specs import RunSpec
from steerline_data.store.folder import check_folder
from steerline_data.store.manifest import Kind, Manifest
from steerline_data.store.streamed import StreamedStore, lacking_shards

Stores = Mapping[Kind, StreamedStore]
# Writes what the stores lack, and gives the input's length. It is told whether to skip prompts that are too long.
FillStreamed = Callable[[Task[RunSpec], Corpus, Stores, bool], Awaitable[int]]


async def stream_to_folders(
    task: Task[RunSpec], corpus: Corpus, folders: Mapping[Kind, Path], fill: FillStreamed, skip_too_long: bool
) -> Manifest:
    """`task` stands for every block but in its source."""
    stores: dict[Kind, StreamedStore] = {}
    task = replace(task, source=replace(task.source, streamed=True))

    def open_stores() -> None:  # which reads the finished shards through
        for kind, folder in folders.items():
            check_folder(folder, task.manifest(kind))
        for kind, folder in folders.items():
            stores[kind] = opened.enter_context(closing(StreamedStore(folder, task.manifest(kind))))

    with ExitStack() as opened:
        await in_thread(open_stores)
        end = await fill(task, corpus, stores, skip_too_long)
        for store in stores.values():
            await in_thread(store.finish_at, end)
    return next(iter(stores.values())).manifest


class _Block(NamedTuple):
    task: Task[RunSpec]  # on the block's rows
    shards: set[range]  # the rows of each shard that a folder still lacks


async def fill_by_blocks(fill: Fill, task: Task[RunSpec], corpus: Corpus, stores: Stores, skip_too_long: bool) -> int:
    """This process reads. Each block is checked whole, while the one before it runs."""
    padding = PaddingWatch(task.info.pad_tokens, task.source.unmasked)

    def read() -> _Block | None:
        source = next(blocks, None)
        if source is None:
            return None
        own = replace(task, source=source)
        return _Block(own, lacking(own, targets_of(stores)))

    async def prepare() -> _Block | None:
        block = await in_thread(read)
        if block is None or not block.shards:
            return block
        padding.check(block.task.source.unmasked)
        return _Block(await checks.check_rows(block.task, skip_too_long), block.shards)

    with closing(corpus.blocks()) as blocks:
        ahead = asyncio.create_task(prepare())
        end = 0
        try:
            while block := await ahead:
                own = block.task
                end = own.rows.stop
                if block.shards:
                    for store in stores.values():
                        await in_thread(store.admit, own.rows, own.skipped)
                ahead = asyncio.create_task(prepare())
                missing = [shard for shard in block.shards if not all(row in own.skipped for row in shard)]
                missing.sort(key=lambda shard: shard.start)
                done = end - sum(map(len, missing))
                own.report(done)
                await fill(own, targets_of(stores), missing, done)
        finally:
            ahead.cancel()
            await asyncio.gather(ahead, return_exceptions=True)
    return end


def targets_of(stores: Stores) -> Targets:
    return {kind: (store.folder, store.manifest) for kind, store in stores.items()}


def lacking(task: Task[RunSpec], targets: Targets) -> set[range]:
    """The shards of the task's rows that any of the folders lacks."""
    return {rows for target in targets.values() for rows in lacking_shards(*target, task.rows, task.shard_hash)}
