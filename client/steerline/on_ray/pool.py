"""The command's workers: how many the cluster holds, starting them, and calling them."""

import asyncio
import math
from collections.abc import Callable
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


@dataclass(frozen=True)
class _Staffing:
    workers: int
    cpus_each: float
    gpus_each: int


def _staffing(address: str, workers: int | None, device: str | None) -> _Staffing:
    """Divides the cluster among so many workers: by default one for each GPU or, without GPUs, for each node."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise SteerlineError(f"the Ray cluster at {address} has no node with a CPU")
    gpus = 0 if device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    if gpus:
        workers = workers or gpus
        if workers > gpus:
            raise SteerlineError(f"--ray-workers {workers} needs as many GPUs, and the cluster has {gpus}")
        cpus_each = min(node["CPU"] / node["GPU"] for node in nodes if node.get("GPU"))
    else:
        workers = workers or len(nodes)
        workers_on_a_node = math.ceil(workers / len(nodes))
        cpus_each = min(node["CPU"] for node in nodes) / workers_on_a_node
    # Ray takes only whole numbers above 1, and sets each worker's threads to match.
    cpus_each = math.floor(cpus_each) if cpus_each >= 1 else math.floor(100 * cpus_each) / 100
    return _Staffing(workers, cpus_each, gpus_each=1 if gpus else 0)


class WorkerPool:
    """Has one worker at first, and more when there are shards to write."""

    def __init__(self, address: str, workers: int | None, launch: Launch) -> None:
        self.launch = launch
        self.actors: list[Actor] = []
        self._staffing = _staffing(address, workers, launch.device)
        self._idle: asyncio.Queue[Actor] = asyncio.Queue()
        self._warn_by_category: dict[type[Warning], FirstWarnings] = {}
        self.grow(1)

    def grow(self, wanted: int | None = None) -> None:
        """Starts workers until there are as many as are wanted, or as the cluster holds."""
        most = self._staffing.workers
        count = most if wanted is None else min(wanted, most)
        while len(self.actors) < count:
            worker_class = ray.remote(Worker).options(
                num_cpus=self._staffing.cpus_each,
                num_gpus=self._staffing.gpus_each,
                max_restarts=-1,
                max_task_retries=STARTS,
            )
            actor = worker_class.remote()
            assert isinstance(actor, ActorHandle)
            self.actors.append(actor)
            self._idle.put_nowait(actor)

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
