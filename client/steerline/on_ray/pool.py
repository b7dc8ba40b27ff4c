"""The command's workers: starting them, checking each before it works, and passing on the work of one that is lost."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ray.exceptions import RayTaskError

from steerline.connection import RETRY_SECONDS
from steerline.on_ray.needs import Needs
from steerline.on_ray.remote_worker import RemoteWorker, WorkerLost
from steerline.on_ray.room import Room
from steerline.on_ray.worker import RESUMES, Launch
from steerline.runner.task import FirstWarnings
from steerline_data.errors import SteerlineError

T = TypeVar("T")
# Does one piece of a job on the worker, and returns False if no piece was left.
Step = Callable[[RemoteWorker], Awaitable[bool]]

_LOG = logging.getLogger("steerline")
_SECONDS_BETWEEN_LOOKS = 1  # at the cluster's nodes
SECONDS_FOR_A_PLACE = 60  # then a job begins without the workers whose places other jobs hold
_SECONDS_OF_SILENCE = 15  # without a worker, after which the user is told what is waited for
_LOSSES_ON_ONE_PIECE = 3  # of workers, which end the job: that piece of work may be what kills them
_LOSSES_IN_ONE_PLACE = 3  # of workers in a row before any has joined, after which the place counts as unfit


class WorkerPool:
    """Has one worker at first, and more when there are shards to write. `workers` is the most, if it is given.

    A worker that lacks one of the `needs` is never given work. Until `begin` it is an error, and afterwards its node
    is left out.
    """

    def __init__(self, address: str, workers: int | None, launch: Launch) -> None:
        self.needs = Needs()
        self.workers: list[RemoteWorker] = []  # those that are fit, and not known to be lost
        self._launch = launch
        self._most = workers
        self._wanted: int | None = 1  # how many the job has work for, or None for any number
        self._room = Room(address, workers, launch.device)
        self._joining: dict[asyncio.Task[None], RemoteWorker] = {}  # each task checks its worker, once that is up
        self._lacks: list[str] = []  # what the workers that were turned away before `begin` lacked
        self._has_begun = False
        self._warn_by_category: dict[type[Warning], FirstWarnings] = {}

    async def close(self) -> None:
        await _cancel(self._joining)

    async def gather(self, wanted: int | None) -> None:
        """Waits until as many workers have joined as are wanted, or as the cluster holds. Refuses if any is unfit."""
        self._wanted = wanted
        while self.workers:  # which joined when less was needed, and so join again
            self._start_joining(self.workers.pop())
        deadline = time.monotonic() + SECONDS_FOR_A_PLACE
        await self._wait_for_any()
        while len(self.workers) < self._places():
            if not self._lacks:
                self._start_workers()
            elif not self._joining:  # every worker that was started has been heard, so one error names all the unfit
                break
            if time.monotonic() > deadline and not self._is_checking_any():
                _LOG.warning("Not waiting for the workers that Ray has no place for yet; they join when it has")
                break
            await self._wait_a_while()
        self._refuse_if_any_was_unfit()

    def begin(self) -> None:
        """From now on an unfit worker does not end the job."""
        self._has_begun = True

    async def on_every_worker(self, step: Step, wanted: int | None = None) -> None:
        """Has each worker take steps until none is left. Meanwhile it asks the cluster for more, up to `wanted`."""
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
        for _ in range(_LOSSES_ON_ONE_PIECE):
            if worker is None or worker not in self.workers:
                worker = await self._least_busy()
            try:
                return await worker.call(method, *args)
            except WorkerLost as error:
                cause = error
                self._lose(worker)
        raise SteerlineError(
            f"{_LOSSES_ON_ONE_PIECE} workers were lost on one piece of work; {RESUMES}. Of the last: {cause}"
        )

    async def _least_busy(self) -> RemoteWorker:
        """Returns a worker that has just answered, so that one which died idle is not held against a piece of work."""
        while True:
            await self._wait_for_any()
            self._refuse_if_any_was_unfit()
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

    def _refuse_if_any_was_unfit(self) -> None:
        if self._lacks:
            raise SteerlineError("\n".join(dict.fromkeys(self._lacks)))

    async def _wait_for_any(self) -> None:
        """Waits for a worker, or for a reason to refuse the job. It gives up on a cluster that long has no fit node."""
        deadline = time.monotonic() + RETRY_SECONDS
        silent_until = time.monotonic() + _SECONDS_OF_SILENCE
        while not self.workers and not self._lacks:
            if self._places():
                deadline = time.monotonic() + RETRY_SECONDS
                awaited = "Ray to start a worker; `ray status` shows whether other jobs hold every place"
            elif time.monotonic() > deadline:
                raise SteerlineError(f"the cluster has had no fit node for a worker for {RETRY_SECONDS:g} s; {RESUMES}")
            else:
                awaited = f"a node that is fit for a worker, for up to {RETRY_SECONDS:g} s"
            if time.monotonic() > silent_until and not self._is_checking_any():
                _LOG.warning("Waiting for %s", awaited)
                silent_until = math.inf
            self._start_workers()
            await self._wait_a_while()

    def _is_checking_any(self) -> bool:
        return any(worker.has_its_place for worker in self._joining.values())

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
        in_use = [worker.host for worker in self.workers if worker.host]
        return self._within_limits(self._room.places(in_use))

    def _free_places(self) -> int:
        """Returns how many more workers should be started. It is negative if some that are joining have no place."""
        still_joining = sum(not task.done() for task in self._joining)
        return self._places() - len(self.workers) - still_joining

    def _within_limits(self, count: int) -> int:
        return min(limit for limit in (count, self._wanted, self._most) if limit is not None)

    def _start_workers(self) -> None:
        for _ in range(self._free_places()):
            self._start_joining(self._new_worker())

    def _new_worker(self) -> RemoteWorker:
        return RemoteWorker(self._room, self._pinned_launch, self._warn)

    def _start_joining(self, worker: RemoteWorker, lost_before_it: int = 0) -> None:
        self._joining[asyncio.create_task(self._join(worker, lost_before_it))] = worker

    async def _join(self, worker: RemoteWorker, lost_before_it: int) -> None:
        """Adds the worker if it is fit. Losses are counted for each place, as one node's end takes all its workers."""
        try:
            await worker.wait_until_up()
            if lack := await self.needs.lack_of(worker):
                self._turn_away(worker, lack)
            else:
                self.workers.append(worker)
        except RayTaskError as error:
            self._turn_away(worker, f"{worker} failed; every node needs the same version of Steerline: {error}")
        except WorkerLost as error:
            if self._free_places() < 0:  # its place has gone with its node
                return
            losses = lost_before_it + 1
            if losses < _LOSSES_IN_ONE_PLACE:
                self._start_joining(self._new_worker(), losses)
            else:
                self._turn_away(worker, f"{worker} was lost as it started, as were {lost_before_it} before it: {error}")
        finally:
            if worker not in self.workers:
                worker.end()

    def _turn_away(self, worker: RemoteWorker, lack: str) -> None:
        self._room.leave_out(worker.host)
        if self._has_begun:
            _LOG.warning("Going on without a node: %s", lack)
        else:
            self._lacks.append(lack)

    def _pinned_launch(self) -> Launch:
        """Returns the launch with the first model's commit, so that a later load ignores a move of the hub's branch."""
        if self.needs.model is None:
            return self._launch
        info = self.needs.model.info
        is_from_the_hub = not Path(info.model).is_absolute()
        names_its_bases_commit = "+" in info.revision  # as the revision of a local adapter does
        if is_from_the_hub or names_its_bases_commit:
            return replace(self._launch, revision=info.revision)
        return self._launch

    async def _keep_asking_for_room(self) -> None:
        """Asks for room to double the number of workers. It stops at an unfit node, as the next would be like it."""
        while not self._room.left_out:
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
