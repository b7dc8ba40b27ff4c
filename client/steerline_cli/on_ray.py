"""`--ray`: a folder's shards, written by Ray Data's workers, each with an engine of its own.

Each worker launches a private server and is its client, so the rows come from the same code as on one machine. First a
single worker answers the command's questions about the model and the prompts' lengths.
"""

import asyncio
import logging
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import RayError

import steerline as sl
from steerline.client import wait
from steerline.connection import Connection
from steerline.folders import Targets, write_shards
from steerline.job import Job
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.store import MANIFEST, read_manifest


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
    """Carries unary calls to one worker, until `fill` replaces it with many."""

    def __init__(self, address: str, workers: int | None, launch: dict[str, Any]) -> None:
        self.address = address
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
        self._launch = launch
        self._first: Any = (
            ray.remote(_Worker).options(**self._resources, max_restarts=2, max_task_retries=2).remote(launch)
        )

    async def unary(self, method: str, request: Any, fingerprint: str = "") -> Any:
        reply, error = await self._first.unary.remote(method, request.SerializeToString())
        if error:
            raise SteerlineError(error)
        return getattr(pb, f"{method}Response").FromString(reply)

    async def fill(self, job: Job, targets: Targets, missing: Sequence[range], done: int) -> None:
        ray.kill(self._first)
        if not missing:
            return
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        portable = replace(job, connection=None, progress=None)  # type: ignore[arg-type]
        shared = {kind: (folder.resolve(), manifest) for kind, (folder, manifest) in targets.items()}
        shards = [{"start": rows.start, "stop": rows.stop} for rows in missing]
        written = ray.data.from_items(shards, override_num_blocks=len(shards)).map(
            _Worker,
            fn_constructor_args=(self._launch, portable, shared),
            compute=ray.data.ActorPoolStrategy(size=min(self._workers, len(shards)), max_tasks_in_flight_per_actor=1),
            **self._resources,
        )
        outcomes = iter(written.iter_batches(batch_size=None, prefetch_batches=0))
        while outcome := await asyncio.to_thread(next, outcomes, None):
            if error := next(filter(None, outcome["error"]), None):
                raise SteerlineError(error)
            done += int(outcome["rows"].sum())
            job.report(done)


class _ClusterClient(sl.AsyncClient):
    def __init__(self, cluster: _Cluster) -> None:
        self.address, self._connection, self._fill = cluster.address, cluster, cluster.fill


class _Worker:
    """Our errors travel as values: raised, Ray would retry them, or bury them in its tracebacks."""

    def __init__(self, launch: dict[str, Any], job: Job | None = None, targets: Targets | None = None) -> None:
        self._launch, self._job, self._targets = launch, job, targets or {}

    @cached_property
    def _connection(self) -> Connection:
        self._client = sl.launch(**self._launch)
        return self._client._inner._connection

    def unary(self, method: str, request: bytes) -> tuple[bytes, str]:
        try:
            message = getattr(pb, f"{method}Request").FromString(request)
            return wait(self._connection.unary(method, message)).SerializeToString(), ""
        except SteerlineError as error:
            return b"", str(error)

    def __call__(self, shard: dict[str, int]) -> dict[str, Any]:
        assert self._job is not None
        rows = range(shard["start"], shard["stop"])
        try:
            for folder, manifest in self._targets.values():
                if not (folder / MANIFEST).exists() or read_manifest(folder).for_file() != manifest.for_file():
                    raise SteerlineError(f"{folder} is not the command's folder; --out must be shared by all nodes")
            wait(write_shards(replace(self._job, connection=self._connection), self._targets, [rows], 0))
        except SteerlineError as error:
            return {"rows": 0, "error": f"on {socket.gethostname()}: {error}"}
        return {"rows": len(rows), "error": ""}
