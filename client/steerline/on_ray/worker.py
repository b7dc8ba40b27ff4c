"""An actor that launches a private server and is its client, so its rows come from the same code as on one machine."""

import socket
import warnings
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import steerline as sl
from steerline.client import wait
from steerline.connection import Connection
from steerline.on_ray.parts import PartReader, SharedInput
from steerline.replica import ServerLost
from steerline.runner import checks
from steerline.runner.padding import UnmaskedIds
from steerline.runner.sinks import Targets, write_shards
from steerline.runner.source import Source
from steerline.runner.streaming import lacking
from steerline.runner.task import Task
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.specs import RunSpec
from steerline_data.store.manifest import MANIFEST, read_manifest

T = TypeVar("T")
STARTS = 3  # of a model's process for one shard, which may be what ends it


@dataclass(frozen=True)
class Job:
    task: Task[RunSpec]  # with no connection and no rows
    targets: Targets
    input: SharedInput | None = None


@dataclass(frozen=True)
class Part:
    """What the command must know of a shard's rows, which it never sees, before the shard is written."""

    rows: range
    ids: dict[int, str]
    more: bool
    lacking: bool
    too_long: dict[int, str]
    skipped: dict[int, str]
    unmasked: Sequence[UnmaskedIds]


class Worker:
    def __init__(self) -> None:
        self._client: sl.Client | None = None
        self._reader: PartReader | None = None
        self._checked_folders = False

    def call(self, launch: dict[str, Any], method: str, *args: Any) -> tuple[Any, list[Warning], str]:
        """Our errors and warnings travel as values: Ray would retry an error, and bury both in its logs."""
        self._launch = launch
        with warnings.catch_warnings(record=True) as caught:
            try:
                result, error = getattr(self, method)(*args), ""
            except SteerlineError as cause:
                result, error = None, str(cause) if method == "unary" else f"on {socket.gethostname()}: {cause}"
        return result, [one.message for one in caught if isinstance(one.message, UserWarning)], error

    def unary(self, method: str, request: bytes) -> bytes:
        message = getattr(pb, f"{method}Request").FromString(request)
        return bytes(self._with_model(lambda connection: connection.unary(method, message)).SerializeToString())

    def sees(self, shared: SharedInput) -> bool:
        return shared.is_here()

    def examine(self, job: Job, rows: range, skip_too_long: bool) -> Part | None:
        """Reads a shard's rows, and checks them if it is not written yet. None past the input's end."""
        self._check_folders(job)
        if (source := self._read(job, rows)) is None:
            return None
        task = replace(job.task, source=source)
        if is_lacking := bool(lacking(task, job.targets)):
            task = self._with_model(lambda to: checks.check_rows(replace(task, connection=to), skip_too_long))
        return Part(
            source.rows, source.ids(), source.more, is_lacking, dict(task.too_long), task.skipped, source.unmasked
        )

    def name(self, job: Job, row: int) -> str:
        source = self._read(job, range(row, row + 1))
        assert source is not None
        return source.name(row)

    def write(self, job: Job, given: Source | range, too_long: dict[int, str]) -> None:
        """One shard, from the rows that are given or else from the input."""
        self._check_folders(job)
        source = self._read(job, given) if isinstance(given, range) else given
        assert source is not None
        task = replace(job.task, source=source, too_long=too_long)
        self._with_model(lambda to: write_shards(replace(task, connection=to), job.targets, [task.rows], 0))

    def _read(self, job: Job, rows: range) -> Source | None:
        assert job.input is not None
        self._reader = self._reader or PartReader(job.input)
        return self._reader.read(rows)

    def _check_folders(self, job: Job) -> None:
        for folder, manifest in () if self._checked_folders else job.targets.values():
            if not (folder / MANIFEST).exists() or read_manifest(folder).for_shard() != manifest.for_shard():
                raise SteerlineError(f"{folder} is not the command's folder; --out must be shared by all nodes")
        self._checked_folders = True

    def _with_model(self, work: Callable[[Connection], Coroutine[Any, Any, T]]) -> T:
        """Starts the model's process, and again if it dies."""
        for _ in range(STARTS):
            try:
                self._client = self._client or sl.launch(**self._launch)
                return wait(work(self._client.runner.connection))
            except ServerLost as error:
                cause = error
                if self._client:
                    self._client.close()
                self._client = None
        raise SteerlineError(
            f"the model's process died {STARTS} times on one piece of work, perhaps for want of memory ({cause}); "
            "the finished shards are kept, and the same command resumes"
        )
