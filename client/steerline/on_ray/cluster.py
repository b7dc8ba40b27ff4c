"""A client whose calls go to the workers of a Ray cluster."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pydantic
import ray
from google.protobuf.message import Message
from ray.exceptions import RayError

import steerline as sl
from steerline.client import wait
from steerline.connection import Connection
from steerline.on_ray.dealing import fill_on_workers, gather_workers
from steerline.on_ray.pool import WorkerPool
from steerline.on_ray.worker import Launch, Worker
from steerline.runner.corpus import Corpus
from steerline.runner.folders import FolderJob
from steerline.runner.runner import Runner, VectorSets
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.specs import RunSpec
from steerline_data.store.manifest import Kind


@contextmanager
def open_cluster(address: str, workers: int | None, launch: Mapping[str, object]) -> Iterator[sl.Client]:
    """Gives a client for `info`, `tokenize` and one job into a folder. `launch` holds the arguments of `sl.launch`."""
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise SteerlineError(f"cannot join the Ray cluster at {address} ({error})") from None
    try:
        pool = WorkerPool(address, workers, pydantic.TypeAdapter(Launch).validate_python(dict(launch)))
        try:
            wait(pool.gather(wanted=1))
            yield sl.Client(_ClusterClient(address, pool))
        finally:
            wait(pool.close())
    except RayError as error:
        raise SteerlineError(f"Ray failed, and the finished shards are kept: {error}") from None
    finally:
        ray.shutdown()


class _ClusterClient(sl.AsyncClient):
    def __init__(self, address: str, pool: WorkerPool) -> None:
        self.address = address
        self.token = None
        self.runner = _ClusterRunner(_PoolConnection(address, pool), partial(fill_on_workers, pool), pool=pool)


@dataclass(frozen=True, kw_only=True)
class _ClusterRunner(Runner):
    pool: WorkerPool

    async def folder_job(
        self, spec: RunSpec, corpus: Corpus, folders: Mapping[Kind, Path], vectors: VectorSets, skip_too_long: bool
    ) -> FolderJob:
        job = await super().folder_job(spec, corpus, folders, vectors, skip_too_long)
        await gather_workers(self.pool, job)
        return job


class _PoolConnection(Connection):
    """Carries unary calls to the least busy worker. It has no channel of its own, and cannot stream."""

    def __init__(self, address: str, pool: WorkerPool) -> None:
        self.address = address
        self.replicas = 1
        self._pool = pool

    async def info(self) -> pb.InfoResponse:
        reply = await self.unary("Info", pb.InfoRequest())
        assert isinstance(reply, pb.InfoResponse)
        return reply

    async def unary(self, method: str, request: Message, fingerprint: str = "") -> Message:
        reply = await self._pool.call(None, Worker.unary, method, request.SerializeToString())
        response_type: type[Message] = getattr(pb, f"{method}Response")
        return response_type.FromString(reply)
