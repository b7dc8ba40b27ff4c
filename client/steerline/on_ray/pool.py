"""The command's workers: how many the cluster holds, starting them, and calling them."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import ray
from google.protobuf.message import Message
from ray.actor import ActorHandle
from ray.exceptions import RayError

from steerline.connection import Connection
from steerline.on_ray.worker import STARTS, Launch, Outcome, Worker
from steerline.runner.task import FirstWarnings
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError

T = TypeVar("T")
Actor = ActorHandle[Worker]
Suits = Callable[[Actor], Awaitable[bool]]
Resources = dict[str, float]  # of one node, by names such as "CPU"

_SECONDS_BETWEEN_ASKS = 1


@dataclass(frozen=True)
class _Share:
    """What one worker takes of a node."""

    cpus: float
    gpus: int
    on_a_node: int = 1  # how many workers without GPUs a node takes. Each holds a copy of the model.

    def count_in(self, nodes: Sequence[Resources]) -> int:
        """Returns how many such workers the nodes hold."""
        count = 0
        for node in nodes:
            by_cpus = math.floor(round(node["CPU"] / self.cpus, 6))  # 0.3 / 0.1 is just under 3
            count += min(by_cpus, int(node.get("GPU", 0)) if self.gpus else self.on_a_node)
        return count


def _nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def _share_of_a_worker(address: str, workers: int | None, device: str | None) -> _Share:
    """Gives each worker a GPU or, without GPUs, the smallest node. More `workers` than nodes divide the nodes."""
    nodes = _nodes()
    if not nodes:
        raise SteerlineError(f"the Ray cluster at {address} has no node with a CPU")
    gpu_nodes = [] if device == "cpu" else [node for node in nodes if node.get("GPU")]
    if gpu_nodes:
        return _Share(_as_ray_takes(min(node["CPU"] / node["GPU"] for node in gpu_nodes)), gpus=1)
    on_a_node = math.ceil((workers or 1) / len(nodes))
    cpus = _as_ray_takes(min(node["CPU"] for node in nodes) / on_a_node)
    if not cpus:
        raise SteerlineError(f"--ray-workers {workers} leaves each less than a hundredth of a CPU; give fewer")
    return _Share(cpus, gpus=0, on_a_node=on_a_node)


def _as_ray_takes(cpus: float) -> float:
    """Rounds down. Ray takes only whole numbers above 1, and sets each worker's threads to match."""
    return math.floor(cpus) if cpus >= 1 else math.floor(100 * cpus) / 100


def _take_room() -> None:
    """Does nothing. While such a task waits for a worker's share, an autoscaler sees that the cluster is too small."""


class WorkerPool:
    """Has one worker at first, and more when there are shards to write. `workers` is the most, if it is given."""

    def __init__(self, address: str, workers: int | None, launch: Launch) -> None:
        self.launch = launch
        self.actors: list[Actor] = []
        self._most = workers
        self._share = _share_of_a_worker(address, workers, launch.device)
        self._idle: asyncio.Queue[Actor] = asyncio.Queue()
        self._warn_by_category: dict[type[Warning], FirstWarnings] = {}
        self.grow(1)

    def grow(self, wanted: int | None = None) -> None:
        """Starts workers until there are as many as are wanted, or as the cluster holds."""
        while self._has_room(wanted):
            self._add(self._new_worker())

    async def on_every_worker(
        self, work: Callable[[Actor], Awaitable[None]], wanted: int | None = None, suits: Suits | None = None
    ) -> None:
        """Awaits `work` for each worker. Meanwhile it asks the cluster for more, up to `wanted`, and those work too.

        It stops asking when a new worker is not one that `suits` the work.
        """
        self.grow(wanted)
        working = {asyncio.ensure_future(work(actor)) for actor in self.actors}
        joining = {asyncio.ensure_future(self._next_worker(wanted, suits))}  # empty once no more are asked for
        try:
            while working:
                done, _ = await asyncio.wait([*working, *joining], return_when=asyncio.FIRST_COMPLETED)
                for finished in working & done:
                    working.remove(finished)
                    finished.result()  # which raises its error
                for finished_joining in joining & done:
                    joining.remove(finished_joining)
                    if actor := finished_joining.result():
                        working.add(asyncio.ensure_future(work(actor)))
                        joining.add(asyncio.ensure_future(self._next_worker(wanted, suits)))
        finally:
            for task in (*working, *joining):
                task.cancel()
            await asyncio.gather(*working, *joining, return_exceptions=True)

    async def _next_worker(self, wanted: int | None, suits: Suits | None) -> Actor | None:
        """Returns one more worker once the cluster has grown and it is up, or None if no more is to join."""
        while not self._has_room(wanted):
            more = self._within_limits(2 * len(self.actors), wanted) - len(self.actors)
            if more <= 0:
                return None
            await asyncio.sleep(_SECONDS_BETWEEN_ASKS)
            await self._ask_for_room(more)
        actor = self._new_worker()
        try:
            await self.call(actor, Worker.is_up)
            if suits is None or await suits(actor):
                self._add(actor)
                return actor
            return None
        finally:
            if actor not in self.actors:  # it does not suit, or the job has ended while it waited for its place
                ray.kill(actor)

    async def _ask_for_room(self, workers: int) -> None:
        """Shows an autoscaler the demand for so many more workers, until there has been room for one.

        Tasks ask, and not workers: one that waited could take a dead worker's place, and keep it from coming back.
        """
        take_room = ray.remote(_take_room).options(num_cpus=self._share.cpus, num_gpus=self._share.gpus)
        asks = [take_room.remote() for _ in range(workers)]
        try:
            with suppress(RayError):  # a node that fails to come up is no reason to end the job
                await asks[0]
        finally:
            for ask in asks:
                ray.cancel(ask)

    def _has_room(self, wanted: int | None) -> bool:
        return len(self.actors) < self._within_limits(self._share.count_in(_nodes()), wanted)

    def _new_worker(self) -> Actor:
        worker_class = ray.remote(Worker).options(
            num_cpus=self._share.cpus, num_gpus=self._share.gpus, max_restarts=-1, max_task_retries=STARTS
        )
        actor = worker_class.remote()
        assert isinstance(actor, ActorHandle)
        return actor

    def _add(self, actor: Actor) -> None:
        self.actors.append(actor)
        self._idle.put_nowait(actor)

    def _within_limits(self, count: int, wanted: int | None) -> int:
        return min(limit for limit in (count, wanted, self._most) if limit is not None)

    async def call_idle(self, method: Callable[..., T], *args: object) -> T:
        """Calls the first worker that is idle."""
        actor = await self._idle.get()
        try:
            return await self.call(actor, method, *args)
        finally:
            self._idle.put_nowait(actor)

    async def call(self, actor: Actor, method: Callable[..., T], *args: object) -> T:
        """Returns what a method of `Worker` gives on that actor. Its warnings and errors are raised here."""
        outcome: Outcome[T] = await actor.call.remote(self.launch, method, *args)
        for warning in outcome.warnings:
            category = type(warning)
            warn = self._warn_by_category.setdefault(category, FirstWarnings(category))
            warn(str(warning))
        if isinstance(outcome.result, SteerlineError):
            raise outcome.result
        return outcome.result


class PoolConnection(Connection):
    """Carries unary calls to any worker that is idle. It has no channel of its own, and cannot stream."""

    def __init__(self, address: str, pool: WorkerPool) -> None:
        self.address = address
        self.replicas = 1
        self._pool = pool

    async def info(self) -> pb.InfoResponse:
        reply = await self.unary("Info", pb.InfoRequest())
        assert isinstance(reply, pb.InfoResponse)
        # A worker that starts after the hub's branch has moved must still load the commit that the folder records.
        is_from_the_hub = not Path(reply.model).is_absolute()
        names_its_bases_commit = "+" in reply.revision  # as the revision of a local adapter does
        if is_from_the_hub or names_its_bases_commit:
            self._pool.launch = replace(self._pool.launch, revision=reply.revision)
        return reply

    async def unary(self, method: str, request: Message, fingerprint: str = "") -> Message:
        reply = await self._pool.call_idle(Worker.unary, method, request.SerializeToString())
        response_type: type[Message] = getattr(pb, f"{method}Response")
        return response_type.FromString(reply)
