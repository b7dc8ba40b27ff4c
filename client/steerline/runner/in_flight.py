"""Keeping several pieces of a task under way, so that no server waits while the client reads, writes or asks.

A piece is a range of rows: those of one shard, or of one call.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial

from steerline.runner.task import Task
from steerline_data.specs import RunSpec

Advance = Callable[[int], None]  # is told how many of a piece's rows are done
_QUICK_PIECES_AT_ONCE = 3  # on each replica
# Pieces that run together all end late, and an interruption loses them all. Slower ones leave no gap worth that.
_QUICK_SECONDS = 10


async def run_pieces(
    task: Task[RunSpec],
    pieces: Iterable[range],
    run: Callable[[range, Advance], Awaitable[None]],
    rows_done: int,
    at_once: int = 1,
) -> None:
    """Calls `run` on each piece, and again if its server is lost. Progress is reported on from `rows_done`.

    Each replica has `at_once` pieces under way, or more once a piece has proved quick.
    """
    waiting = iter(pieces)
    done_within: dict[range, int] = {}  # the finished rows of each piece that is under way
    spares_may_start = asyncio.Event()

    def report() -> None:
        task.report(rows_done + sum(done_within.values()))

    def advance(piece: range, finished_rows: int) -> None:
        done_within[piece] = finished_rows
        report()

    async def work(is_spare: bool) -> None:
        nonlocal rows_done
        if is_spare:
            await spares_may_start.wait()
        for piece in waiting:
            began = time.monotonic()
            await task.connection.retry(partial(run, piece, partial(advance, piece)))
            if time.monotonic() - began < _QUICK_SECONDS:
                spares_may_start.set()
            rows_done += len(piece)
            done_within.pop(piece, None)
            report()
        spares_may_start.set()  # they find nothing left, and end

    regulars = at_once * task.connection.replicas
    workers = max(at_once, _QUICK_PIECES_AT_ONCE) * task.connection.replicas
    await run_together(work(is_spare=number >= regulars) for number in range(workers))


async def run_together(works: Iterable[Coroutine[object, object, None]]) -> None:
    """Runs the coroutines at once. The first failure ends them all, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work)
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
