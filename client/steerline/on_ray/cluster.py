"""A client whose calls go to the workers of a Ray cluster."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import pydantic
import ray
from ray.exceptions import RayError

import steerline as sl
from steerline.on_ray.dealing import fill_on_workers
from steerline.on_ray.pool import PoolConnection, WorkerPool
from steerline.on_ray.worker import Launch
from steerline.runner.runner import Runner
from steerline_data.errors import SteerlineError


@contextmanager
def open_cluster(address: str, workers: int | None, launch: Mapping[str, object]) -> Iterator[sl.Client]:
    """Gives a client for `info`, `tokenize` and one job into a folder. `launch` holds the arguments of `sl.launch`."""
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise SteerlineError(f"cannot join the Ray cluster at {address} ({error})") from None
    try:
        pool = WorkerPool(address, workers, pydantic.TypeAdapter(Launch).validate_python(dict(launch)))
        yield sl.Client(_ClusterClient(address, pool))
    except RayError as error:
        raise SteerlineError(f"Ray failed, and the finished shards are kept: {error}") from None
    finally:
        ray.shutdown()


class _ClusterClient(sl.AsyncClient):
    def __init__(self, address: str, pool: WorkerPool) -> None:
        self.address = address
        self.token = None
        self.runner = Runner(PoolConnection(address, pool), fill=partial(fill_on_workers, pool))
