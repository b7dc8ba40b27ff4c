"""The command's workers: starting them, checking each before it works, and passing on the work of one that is lost."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from steerline.connection import RETRY_SECONDS
from steerline.on_ray.needs import Needs
from steerline.on_ray.remote_worker import RemoteWorker, WorkerLost
from steerline.on_ray.room import Room
from steerline.on_ray.worker import STARTS, Launch
from steerline.runner.task import FirstWarnings
from steerline_data.errors import SteerlineError

T = TypeVar("T")
# Does one piece of a job on the worker, and returns False if no piece was left.
Step = Callable[[RemoteWorker], Awaitable[bool]]

_LOG = logging.getLogger("steerline")
_SECONDS_BETWEEN_LOOKS = 1  # at the cluster's nodes
SECONDS_FOR_A_PLACE = 60  # then a job begins without the workers whose places other jobs hold
_RESUMES = "the finished shards are kept, and the same command resumes"


class WorkerPool:
    """Has one worker at first, and more when there are shards to write. `workers` is the most, if it is given.

    A worker that lacks one of the `needs` is never given work. Before the work begins it is an error, and afterwards
    its node is left out.
    """

    def __init__(self, address: str, workers: int | None, launch: Launch) -> None:
        self.needs = Needs()
        self.workers: list[RemoteWorker] = []  # those that are fit, and not known to be lost
        self._launch = launch
        self._most = workers
        self._wanted: int | None = 1  # how many the job has work for, or None for any number
        self._room = Room(address, workers, launch.device)
        self._joining: dict[asyncio.Task[None], RemoteWorker] = {}  # each task checks its worker, once that is up
        self._lacks: list[str] = []  # what the workers that were turned away lacked
        self._lost_while_joining = 0  # since the last that joined
        self._has_begun = False
        self._warn_by_category: dict[type[Warning], FirstWarnings] = {}

    async def close(self) -> None:
        await _cancel(self._joining)

    async def gather(self, wanted: int | None) -> None:
        """Waits until as many workers have joined as are wanted, or as the cluster holds. Refuses if any is unfit."""
        self._wanted = wanted
        for worker in list(self.workers):  # which joined when less was needed
            await self._check(worker)
        deadline = time.monotonic() + SECONDS_FOR_A_PLACE
        while len(self.workers) < self._places():
            if not self._lacks:
                self._start_workers()
            is_checking = any(worker.host for worker in self._joining.values())
            if self._lacks and not self._joining:  # all have been heard, so that one error names every unfit worker
                break
            if time.monotonic() > deadline and not is_checking and (self.workers or self._lacks):
                _LOG.warning("Not waiting for the workers that Ray has no place for yet; they join when it has")
                break
            await self._wait_a_while()
        if self._lacks:
            raise SteerlineError("\n".join(dict.fromkeys(self._lacks)))

    async def on_every_worker(self, step: Step, wanted: int | None = None) -> None:
        """Has each worker take steps until none is left. Meanwhile it asks the cluster for more, up to `wanted`."""
        self._has_begun = True
        self._wanted = wanted
        working: dict[RemoteWorker, asyncio.Task[None]] = {}
        steps_remain = True

        async def work(worker: RemoteWorker) -> None:
            nonlocal steps_remain
            while steps_remain and worker in self.workers:
                if not await step(worker):
                    steps_remain = False

        asking = asyncio.create_task(self._keep_asking_for_room())
        try:
            while steps_remain or working:
                if steps_remain:
                    self._start_workers()
                    await self._wait_for_any()
                    for worker in self.workers:
                        if worker not in working:
                            working[worker] = asyncio.create_task(work(worker))
                await self._wait_a_while(*working.values())
                for worker, task in list(working.items()):
                    if task.done():
                        del working[worker]
                        task.result()  # which raises its error
        finally:
            await _cancel([asking, *working.values()])

    async def call(self, worker: RemoteWorker | None, method: Callable[..., T], *args: object) -> T:
        """Returns what a method of `Worker` gives on that worker or, if it is None or lost, on another."""
        for _ in range(STARTS):
            if worker is None or worker not in self.workers:
                worker = await self._least_busy()
            try:
                return await worker.call(method, *args)
            except WorkerLost as error:
                cause = error
                self._lose(worker)
        raise SteerlineError(f"{STARTS} workers were lost on one piece of work; {_RESUMES}. Of the last: {cause}")

    async def _least_busy(self) -> RemoteWorker:
        """Returns a worker that has just answered, so that one which died idle is not held against a piece of work."""
        while True:
            await self._wait_for_any()
            worker = min(self.workers, key=lambda worker: worker.calls_under_way)
            try:
                await worker.wait_until_up()
                return worker
            except WorkerLost:
                self._lose(worker)

    def _lose(self, worker: RemoteWorker) -> None:
        if worker in self.workers:
            _LOG.warning("Lost %s; another takes over its work", worker)
            self.workers.remove(worker)
            worker.end()

    async def _wait_for_any(self) -> None:
        """Waits until there is a worker. It gives up on a cluster that has long had no place for one."""
        deadline = time.monotonic() + RETRY_SECONDS
        while not self.workers:
            if self._places():
                deadline = time.monotonic() + RETRY_SECONDS
            elif self._lacks:
                raise SteerlineError(f"no worker is left, since {self._lacks[-1]}")
            elif time.monotonic() > deadline:
                raise SteerlineError(f"the cluster has had no node for a worker for {RETRY_SECONDS:g} s; {_RESUMES}")
            self._start_workers()
            await self._wait_a_while()

    async def _wait_a_while(self, *tasks: asyncio.Task[None]) -> None:
        """Returns when one of the tasks ends or a worker joins, or else when it is time to look at the nodes again."""
        pause = asyncio.create_task(asyncio.sleep(_SECONDS_BETWEEN_LOOKS))
        try:
            done, _ = await asyncio.wait([pause, *tasks, *self._joining], return_when=asyncio.FIRST_COMPLETED)
        finally:
            pause.cancel()
        for joined in done.intersection(self._joining):
            del self._joining[joined]
            joined.result()  # which raises its error

    def _places(self) -> int:
        """Returns how many workers there should be now."""
        if self._lost_while_joining >= STARTS:
            return len(self.workers)
        return self._within_limits(self._room.places())

    def _within_limits(self, count: int) -> int:
        return min(limit for limit in (count, self._wanted, self._most) if limit is not None)

    def _start_workers(self) -> None:
        still_joining = sum(not task.done() for task in self._joining)
        for _ in range(self._places() - len(self.workers) - still_joining):
            worker = RemoteWorker(self._room, self._launch_of_the_next(), self._warn)
            self._joining[asyncio.create_task(self._join(worker))] = worker

    async def _join(self, worker: RemoteWorker) -> None:
        try:
            await worker.wait_until_up()
            if lack := await self.needs.lack_of(worker):
                self._turn_away(worker, lack)
            else:
                self.workers.append(worker)
                self._lost_while_joining = 0
        except WorkerLost as error:
            self._lost_while_joining += 1
            if self._lost_while_joining >= STARTS:
                self._turn_away(worker, f"{worker} was lost as it started, as were {STARTS - 1} before it: {error}")
        finally:
            if worker not in self.workers:
                worker.end()

    async def _check(self, worker: RemoteWorker) -> None:
        try:
            if lack := await self.needs.lack_of(worker):
                self.workers.remove(worker)
                worker.end()
                self._turn_away(worker, lack)
        except WorkerLost:
            self._lose(worker)

    def _turn_away(self, worker: RemoteWorker, lack: str) -> None:
        self._lacks.append(lack)
        if worker.host:
            self._room.left_out.add(worker.host.node_id)
        if self._has_begun:
            _LOG.warning("Going on without a node: %s", lack)

    def _launch_of_the_next(self) -> Launch:
        """A worker that starts after the hub's branch has moved must still load the commit that the folder records."""
        if self.needs.model is None:
            return self._launch
        info = self.needs.model.info
        is_from_the_hub = not Path(info.model).is_absolute()
        names_its_bases_commit = "+" in info.revision  # as the revision of a local adapter does
        if is_from_the_hub or names_its_bases_commit:
            return replace(self._launch, revision=info.revision)
        return self._launch

    async def _keep_asking_for_room(self) -> None:
        """Asks for as many workers again as there are. It stops at an unfit node, as the next would be like it."""
        while not self._lacks:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            more = self._within_limits(max(2 * len(self.workers), 1)) - len(self.workers)
            if more > 0 and not self._joining:
                await self._room.ask_for(more)

    def _warn(self, warning: Warning) -> None:
        category = type(warning)
        warn = self._warn_by_category.setdefault(category, FirstWarnings(category))
        warn(str(warning))


async def _cancel(tasks: Collection[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
