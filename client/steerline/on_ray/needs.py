"""What a worker must have before it is given work."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from steerline.on_ray.remote_worker import RemoteWorker, WorkerLost
from steerline.on_ray.shared_input import SharedInput
from steerline.on_ray.worker import Worker
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError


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
        return f"revision {self.info.revision}, in {self.info.dtype} on {self.info.engine}"


@dataclass
class Needs:
    model: LoadedModel | None = None  # that of the first worker to load one
    stagings: Mapping[Path, Path] = field(default_factory=dict)  # for each of the job's folders, one that it must find
    input: SharedInput | None = None  # if the workers read it themselves

    async def lack_of(self, worker: RemoteWorker) -> str | None:
        """Returns what the worker lacks, in words that name it, or None if it is fit to work."""
        while True:
            asked_for = (self.stagings, self.input)
            lack = await self._first_lack_of(worker)
            if asked_for == (self.stagings, self.input):  # or the job has moved on while the worker loaded its model
                return lack

    async def _first_lack_of(self, worker: RemoteWorker) -> str | None:
        try:
            await worker.call(Worker.check_folders, self.stagings)
            if self.input and not await worker.call(Worker.sees, self.input):
                return f"{worker} lacks the input, or has only a copy of it"
            loaded = await LoadedModel.of(worker)
        except WorkerLost:
            raise
        except SteerlineError as error:
            return str(error)
        if self.model is None:
            self.model = loaded
        if loaded.info.fingerprint != self.model.info.fingerprint:
            return (
                f"{worker} has {loaded.info.model} at {loaded}, but the first, at {self.model.address}, loaded "
                f"{self.model}; every node needs the same model, and the same version of Steerline"
            )
        return None
