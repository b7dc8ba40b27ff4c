"""The command's workers: how many the cluster holds, starting them, and calling them."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import ray
from google.protobuf.message import Message
from ray.actor import ActorHandle

from steerline.connection import Connection
from steerline.on_ray.worker import STARTS, Launch, Outcome, Worker
from steerline.runner.task import FirstWarnings
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError

T = TypeVar("T")
Actor = ActorHandle[Worker]
Resources = dict[str, float]  # of one node, by names such as "CPU"

_SECONDS_BETWEEN_ASKS = 1


@dataclass(frozen=True)
class _Share:
    """What one worker takes of a node."""

    cpus: float
    gpus: int

    def count_in(self, nodes: Sequence[Resources]) -> int:
        """Returns how many such workers the nodes hold."""
        count = 0
        for node in nodes:
            by_cpus = math.floor(round(node["CPU"] / self.cpus, 6))  # 0.3 / 0.1 is just under 3
            count += min(by_cpus, int(node.get("GPU", 0))) if self.gpus else by_cpus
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
        cpus = min(node["CPU"] / node["GPU"] for node in gpu_nodes)
    else:
        workers_on_a_node = math.ceil((workers or 1) / len(nodes))
        cpus = min(node["CPU"] for node in nodes) / workers_on_a_node
    # Ray takes only whole numbers above 1, and sets each worker's threads to match.
    cpus = math.floor(cpus) if cpus >= 1 else math.floor(100 * cpus) / 100
    return _Share(cpus, gpus=1 if gpu_nodes else 0)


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

    def grow(self, wanted: int | None = None) -> list[Actor]:
        """Starts workers until there are as many as are wanted, or as the cluster holds. Returns the new ones."""
        count = self._within_limits(self._share.count_in(_nodes()), wanted)
        started = []
        while len(self.actors) < count:
            worker_class = ray.remote(Worker).options(
                num_cpus=self._share.cpus, num_gpus=self._share.gpus, max_restarts=-1, max_task_retries=STARTS
            )
            actor = worker_class.remote()
            assert isinstance(actor, ActorHandle)
            self.actors.append(actor)
            self._idle.put_nowait(actor)
            started.append(actor)
        return started

    async def on_every_worker(self, work: Callable[[Actor], Awaitable[None]], wanted: int | None = None) -> None:
        """Awaits `work` for each worker. Meanwhile it asks for more, up to `wanted`, and gives those work too."""
        self.grow(wanted)
        working = {asyncio.ensure_future(work(actor)) for actor in self.actors}
        room = asyncio.ensure_future(self._wait_for_room(wanted))
        try:
            while working:
                done, _ = await asyncio.wait([*working, room], return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()  # which raises its error
                working -= done
                if room in done and working:
                    working |= {asyncio.ensure_future(work(actor)) for actor in self.grow(wanted)}
                    room = asyncio.ensure_future(self._wait_for_room(wanted))
        finally:
            for task in (*working, room):
                task.cancel()
            await asyncio.gather(*working, room, return_exceptions=True)

    async def _wait_for_room(self, wanted: int | None) -> None:
        """Asks the cluster for up to as many workers again, and returns once there may be room for one.

        Tasks ask, and not workers: one that waited could take a dead worker's place, and keep it from coming back.
        """
        await asyncio.sleep(_SECONDS_BETWEEN_ASKS)
        more = self._within_limits(2 * len(self.actors), wanted) - len(self.actors)
        if more <= 0:
            await asyncio.Event().wait()  # until it is cancelled
        take_room = ray.remote(_take_room).options(num_cpus=self._share.cpus, num_gpus=self._share.gpus)
        asks = [take_room.remote() for _ in range(more)]
        try:
            await asks[0]
        finally:
            for ask in asks:
                ray.cancel(ask)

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
