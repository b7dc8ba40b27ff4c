"""The command's side: it starts the workers, deals out the shards, and keeps the folder's manifest."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

import steerline as sl
from steerline.connection import Connection
from steerline.on_ray.parts import SharedInput
from steerline.on_ray.worker import STARTS, Job, Part, Worker
from steerline.runner.corpus import Corpus, SeenIds, repeated_id
from steerline.runner.in_flight import run_together
from steerline.runner.padding import PaddingWatch
from steerline.runner.runner import Runner
from steerline.runner.sinks import Targets
from steerline.runner.streaming import Stores, fill_by_blocks, targets_of
from steerline.runner.task import FirstWarnings, Task
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.files import in_thread
from steerline_data.specs import RunSpec


@contextmanager
def open_cluster(address: str, workers: int | None, launch: dict[str, Any]) -> Iterator[sl.Client]:
    """A client for `info`, `tokenize` and one job into a folder. `launch` holds the arguments of `sl.launch`."""
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise SteerlineError(f"cannot join the Ray cluster at {address} ({error})") from None
    try:
        yield sl.Client(_ClusterClient(_Cluster(address, workers, launch)))
    except RayError as error:
        raise SteerlineError(f"Ray failed, and the finished shards are kept: {error}") from None
    finally:
        ray.shutdown()


class _Cluster(Connection):
    """Carries unary calls to any worker that is idle. It has one at first, and more when there are shards to write."""

    def __init__(self, address: str, workers: int | None, launch: dict[str, Any]) -> None:
        self.address, self.replicas = address, 1
        self._warn: dict[type[Warning], FirstWarnings] = {}
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpus = int(sum(node.get("GPU", 0) for node in nodes)) if launch["device"] != "cpu" else 0
        nodes = [node for node in nodes if node.get("GPU") or not gpus]
        if not nodes:
            raise SteerlineError(f"the Ray cluster at {address} has no node with a CPU")
        self._workers = workers or gpus or len(nodes)
        if gpus and self._workers > gpus:
            raise SteerlineError(f"--ray-workers {workers} needs as many GPUs, and the cluster has {gpus}")
        cpus = min(node["CPU"] / (node["GPU"] if gpus else math.ceil(self._workers / len(nodes))) for node in nodes)
        # Ray takes whole numbers above 1, and sets each worker's threads to match.
        self._resources = {"num_cpus": math.floor(cpus) or math.floor(100 * cpus) / 100, "num_gpus": int(bool(gpus))}
        self._launch, self._actors = launch, list[Any]()
        self._idle: asyncio.Queue[Any] = asyncio.Queue()
        self._grow(1)

    async def info(self) -> pb.InfoResponse:
        reply: pb.InfoResponse = await self.unary("Info", pb.InfoRequest())
        # A worker that starts after the hub's branch has moved must still load the commit that the folder records.
        # A local adapter's revision names its base's commit, after a plus.
        if not Path(reply.model).is_absolute() or "+" in reply.revision:
            self._launch = self._launch | {"revision": reply.revision}
        return reply

    async def unary(self, method: str, request: Any, fingerprint: str = "") -> Any:
        reply = await self._call_idle("unary", method, request.SerializeToString())
        return getattr(pb, f"{method}Response").FromString(reply)

    async def fill(self, task: Task[RunSpec], targets: Targets, missing: Sequence[range], done: int) -> None:
        """Each worker is sent the rows of its shards."""
        self._grow(len(missing))
        job, waiting = _shared_job(task, targets), iter(missing)

        async def work() -> None:
            nonlocal done
            for rows in waiting:
                too_long = {row: task.too_long[row] for row in rows if row in task.too_long}
                await self._call_idle("write", job, task.source.part(rows), too_long)
                task.report(done := done + len(rows))

        await run_together(work() for _ in self._actors)

    async def fill_streamed(self, task: Task[RunSpec], corpus: Corpus, stores: Stores, skip_too_long: bool) -> int:
        """Each worker reads, checks and writes its own shards, if all of them can see the input."""
        self._grow(self._workers)
        shared = SharedInput.of(corpus)
        if not shared or not all(await asyncio.gather(*(self._call(one, "sees", shared) for one in self._actors))):
            return await fill_by_blocks(self.fill, task, corpus, stores, skip_too_long)
        job, size = _shared_job(task, targets_of(stores), shared), next(iter(stores.values())).manifest.shard_rows
        starts, turns = count(0, size), defaultdict[int, asyncio.Event](asyncio.Event)
        done, failure = 0, None
        end: int | None = None
        turns[0].set()
        padding = PaddingWatch(task.info.pad_tokens, task.source.unmasked)

        async def take(actor: Any, start: int) -> Part | None:
            """Parts are admitted in the order of their rows, so a fault is found where one machine would find it."""
            nonlocal end, failure
            examined = asyncio.ensure_future(
                self._call(actor, "examine", job, range(start, start + size), skip_too_long)
            )
            try:
                await asyncio.wait([examined])
                await turns[start].wait()
                part: Part | None = examined.result()
                if part is None or failure:
                    return None
                if repeated := seen.add(part.ids):
                    raise repeated_id(await self._call(actor, "name", job, repeated[0]), repeated[1])
                padding.check(part.unmasked)
                for store in stores.values() if part.lacking else ():
                    await in_thread(store.admit, part.rows, part.skipped)
                end = None if part.more else part.rows.stop
                return part
            except SteerlineError as error:
                failure = failure or error  # the others finish the shards that they have begun
                return None
            finally:
                examined.cancel()
                turns.pop(start, None)
                turns[start + size].set()

        async def work(actor: Any) -> None:
            nonlocal done
            while end is None and not failure and (part := await take(actor, next(starts))):
                if part.lacking and len(part.skipped) < len(part.rows):
                    await self._call(actor, "write", job, part.rows, part.too_long)
                done += len(part.rows)
                if task.progress:
                    task.progress(done, end)

        with closing(SeenIds()) as seen:
            await run_together(map(work, self._actors))
        if failure:
            raise failure
        assert end is not None
        return end

    def _grow(self, wanted: int) -> None:
        options = self._resources | {"max_restarts": -1, "max_task_retries": STARTS}
        while len(self._actors) < min(self._workers, wanted):
            self._actors.append(ray.remote(Worker).options(**options).remote())
            self._idle.put_nowait(self._actors[-1])

    async def _call_idle(self, method: str, *args: Any) -> Any:
        actor = await self._idle.get()
        try:
            return await self._call(actor, method, *args)
        finally:
            self._idle.put_nowait(actor)

    async def _call(self, actor: Any, method: str, *args: Any) -> Any:
        result, warnings, error = await actor.call.remote(self._launch, method, *args)
        for warning in warnings:
            self._warn.setdefault(type(warning), FirstWarnings(type(warning)))(str(warning))
        if error:
            raise SteerlineError(error)
        return result


class _ClusterClient(sl.AsyncClient):
    def __init__(self, cluster: _Cluster) -> None:
        self.address, self.token = cluster.address, None
        self.runner = Runner(cluster, cluster.fill, cluster.fill_streamed)


def _shared_job(task: Task[RunSpec], targets: Targets, shared: SharedInput | None = None) -> Any:
    bare = replace(task, connection=None, progress=None, source=task.source.part(task.rows[:0]), too_long={})  # type: ignore[arg-type]
    return ray.put(Job(bare, {kind: (folder.resolve(), its) for kind, (folder, its) in targets.items()}, shared))
