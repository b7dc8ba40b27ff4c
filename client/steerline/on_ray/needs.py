"""What a worker must have before it is given work."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from steerline.on_ray.remote_worker import RemoteWorker, WorkerLost
from steerline.on_ray.shared_input import SharedInput
from steerline.on_ray.worker import Worker
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.store.staging import probe_for


@dataclass(frozen=True)
class LoadedModel:
    info: pb.InfoResponse
    address: str  # of the host that loaded it

    @classmethod
    async def of(cls, worker: RemoteWorker) -> "LoadedModel":
        """Has the worker load the model, unless it has."""
        reply = await worker.call(Worker.unary, "Info", pb.InfoRequest().SerializeToString())
        assert worker.host is not None
        return cls(pb.InfoResponse.FromString(reply), worker.host.address)

    def __str__(self) -> str:
        return f"{self.info.model} at revision {self.info.revision}, in {self.info.dtype} on {self.info.engine}"


@dataclass
class Needs:
    model: LoadedModel | None = None  # that of the first worker to load one
    folders: Sequence[Path] = ()  # to which it must be able to write
    input: SharedInput | None = None  # if the workers read it themselves

    async def lack_of(self, worker: RemoteWorker) -> str | None:
        """Returns what the worker lacks, in words that name it, or None if it is fit to work."""
        try:
            await self._check_folders(worker)
            await self._check_model(worker)
            await self._check_input(worker)  # last, since `input` may be set while the worker loads its model
        except WorkerLost:
            raise
        except SteerlineError as error:
            return str(error)
        return None

    async def _check_folders(self, worker: RemoteWorker) -> None:
        with ExitStack() as stack:
            probes = {folder: stack.enter_context(probe_for(folder)) for folder in self.folders}
            await worker.call(Worker.check_folders, probes)

    async def _check_model(self, worker: RemoteWorker) -> None:
        loaded = await LoadedModel.of(worker)
        if self.model is None:
            self.model = loaded
        if loaded.info.fingerprint != self.model.info.fingerprint:
            raise SteerlineError(
                f"{worker} has {loaded}, but the first, at {self.model.address}, loaded {self.model}; "
                "every node needs the same model at the same path, and the same version of Steerline"
            )

    async def _check_input(self, worker: RemoteWorker) -> None:
        if self.input and not await worker.call(Worker.sees, self.input):
            raise SteerlineError(f"{worker} lacks the input, or has only a copy of it")
