"""An actor that launches a private server and is its client, so its rows come from the same code as on one machine."""

import os
import warnings
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import ray
from google.protobuf.message import Message

import steerline as sl
from steerline.client import wait
from steerline.connection import Connection
from steerline.on_ray.shared_input import ShardReader, SharedInput
from steerline.replica import ServerLost
from steerline.runner import checks
from steerline.runner.block import PromptBlock
from steerline.runner.encodings import Encodings
from steerline.runner.folders import Targets, shards_to_write, write_shards
from steerline.runner.padding import UnmaskedIds
from steerline.runner.task import Task
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.specs import RunSpec

T = TypeVar("T")
RESUMES = "the finished shards are kept, and the same command resumes"
_STARTS = 3  # of a model's process, for one piece of work, which may be what ends it


@dataclass(frozen=True)
class Launch:
    """The arguments of `sl.launch`, with which each worker starts its server."""

    model: str
    dtype: str | None = None
    device: str | None = None
    engine: str | None = None
    revision: str | None = None


class _NoConnection(Connection):
    """Stands in a task until a worker gives it the connection to its own server."""

    def __init__(self) -> None:
        pass


@dataclass(frozen=True)
class WorkOrder:
    """What all the shards of a job have in common. Ray stores it once."""

    info: sl.Info
    spec: RunSpec
    sets: Sequence[sl.Vectors | sl.Sae]
    targets: Targets
    input: SharedInput | None  # None if the command sends each shard's rows

    @property
    def stagings(self) -> dict[Path, Path]:
        """Returns the staging folder of each folder."""
        return {target.folder: target.staging for target in self.targets.values() if target.staging}

    @classmethod
    def of(cls, task: Task[RunSpec], targets: Targets, input: SharedInput | None = None) -> "WorkOrder":
        return cls(task.info, task.spec, task.sets, targets, input)

    def task(self, block: PromptBlock) -> Task[RunSpec]:
        """Returns the job's task on these rows, as yet without a connection."""
        return Task(_NoConnection(), self.info, self.spec, block, self.sets)


@dataclass(frozen=True)
class ExaminedShard:
    """What the command must know of a shard's rows, which it never sees, before the shard is written."""

    rows: range
    ids: dict[int, str]  # by row, as are `too_long` and `skipped`
    is_last: bool
    is_lacking: bool  # a folder has yet to get it
    too_long: dict[int, str]
    skipped: dict[int, str]  # the rows that are too long or empty
    unmasked: Sequence[UnmaskedIds]


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """A worker's answer. Ray would wrap an error in a traceback and leave a warning in its logs, so both are values."""

    result: T | SteerlineError
    warnings: list[Warning]


class Worker:
    def __init__(self) -> None:
        self._launch: Launch  # comes with each call, since the command pins the revision after the first load
        self._client: sl.Client | None = None
        self._reader: ShardReader | None = None
        self._examined: Task[RunSpec] | None = None  # on the last shard that was checked here, with its tokens

    def call(self, launch: Launch, method: Callable[..., T], *args: object) -> Outcome[T]:
        """Runs one of the methods below. The command calls nothing else."""
        self._launch = launch
        result: T | SteerlineError
        with warnings.catch_warnings(record=True) as caught:
            try:
                result = method(self, *args)
            except SteerlineError as error:
                # A running server that refuses a request would do so on any node, so that error names no worker.
                is_the_requests_fault = method.__name__ == "unary" and self._client is not None
                where = "" if is_the_requests_fault else f"the worker at {ray.util.get_node_ip_address()}: "
                result = SteerlineError(f"{where}{error}")
        return Outcome(result, [record.message for record in caught if isinstance(record.message, UserWarning)])

    def check_folders(self, stagings: Mapping[Path, Path]) -> None:
        """Refuses unless this node can write to the hidden folder that the command has made for each folder."""
        for folder, staging in stagings.items():
            if not os.access(staging, os.F_OK):
                raise SteerlineError(
                    f"it does not see the command's {folder}; --out must be on a disk that all nodes share, at one path"
                )
            if not os.access(staging, os.W_OK):
                raise SteerlineError(f"it may not write to {folder}; check its user's rights, and how that is mounted")

    def unary(self, method: str, request: bytes) -> bytes:
        """Passes a serialised request to this worker's server, and returns its serialised reply."""
        request_type: type[Message] = getattr(pb, f"{method}Request")
        message = request_type.FromString(request)
        reply: Message = self._with_model(lambda connection: connection.unary(method, message))
        return reply.SerializeToString()

    def sees(self, shared: SharedInput) -> bool:
        return shared.is_here()

    def examine(self, order: WorkOrder, rows: range, skip_too_long: bool) -> ExaminedShard | None:
        """Reads a shard's rows, and checks them if it is not written yet. Returns None past the input's end."""
        self.check_folders(order.stagings)
        block = self._read(order, rows)
        if block is None:
            return None
        task = order.task(block)
        is_lacking = bool(shards_to_write(task, order.targets))
        if is_lacking:
            task = self._check_rows(task, skip_too_long)
            self._examined = task
        return ExaminedShard(
            rows=block.rows,
            ids=block.ids(),
            is_last=not block.more,
            is_lacking=is_lacking,
            too_long=dict(task.too_long),
            skipped=task.skipped,
            unmasked=block.unmasked,
        )

    def name_of_row(self, order: WorkOrder, row: int) -> str:
        """Returns what a message calls the row: its file, line and id."""
        block = self._read(order, range(row, row + 1))
        assert block is not None
        return block.name(row)

    def write_examined(self, order: WorkOrder, rows: range, too_long: dict[int, str]) -> None:
        """Writes a shard that has been examined. A worker that has taken over from a lost one reads its rows again."""
        if self._examined and self._examined.rows == rows:
            self._write(self._examined, order.targets)
            return
        block = self._read(order, rows)
        assert block is not None
        self.write(order, block, too_long, tokens={})

    def write(self, order: WorkOrder, block: PromptBlock, too_long: dict[int, str], tokens: dict[int, bytes]) -> None:
        """Writes the shard that holds just these rows. They have been checked, which gave `too_long` and `tokens`."""
        self.check_folders(order.stagings)
        task = replace(order.task(block), too_long=too_long, encodings=Encodings(order.spec, block, tokens))
        self._write(task, order.targets)

    def _write(self, task: Task[RunSpec], targets: Targets) -> None:
        self._with_model(
            lambda connection: write_shards(replace(task, connection=connection), targets, [task.rows], rows_done=0)
        )

    def _check_rows(self, task: Task[RunSpec], skip_too_long: bool) -> Task[RunSpec]:
        return self._with_model(
            lambda connection: checks.check_rows(replace(task, connection=connection), skip_too_long)
        )

    def _read(self, order: WorkOrder, rows: range) -> PromptBlock | None:
        assert order.input is not None
        if self._reader is None:
            self._reader = ShardReader(order.input)
        return self._reader.read(rows)

    def _with_model(self, work: Callable[[Connection], Coroutine[object, object, T]]) -> T:
        """Returns what `work` gives on this worker's server, whose process is started, and again if it dies."""
        for _ in range(_STARTS):
            try:
                if self._client is None:
                    self._client = sl.launch(**asdict(self._launch))
                return wait(work(self._client.runner.connection))
            except ServerLost as error:
                cause = error
                if self._client:
                    self._client.close()
                self._client = None
        raise SteerlineError(
            f"the model's process died {_STARTS} times on one piece of work, perhaps for want of memory ({cause}); "
            f"{RESUMES}"
        )
