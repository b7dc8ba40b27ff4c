"""What the methods share: reading their prompts, making their cases, and running a job into memory or a folder."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from steerline.methods.options import CaseOptions, GridOptions, JobOptions, only
from steerline.runner import sinks
from steerline.runner.block import Prompts
from steerline.runner.corpus import Corpus
from steerline.runner.folders import FolderJob
from steerline.runner.runner import Runner, VectorSets
from steerline.runner.task import Task
from steerline_data.cases import Cases
from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.frames import is_frame
from steerline_data.sae import Sae
from steerline_data.specs import CaptureSpec, RunSpec, ScoreSpec, SweepSpec
from steerline_data.store.manifest import Kind
from steerline_data.store.results import Results, load, to_frame
from steerline_data.validation import listed
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    import polars as pl

Folder = str | os.PathLike[str]
GridVectors = Vectors | Sae | Sequence[Vectors | Sae | str] | None


class Methods:
    runner: Runner


@dataclass(frozen=True)
class Job:
    """A method's whole run over its prompts, ready to go to memory or to folders."""

    runner: Runner
    spec: RunSpec
    corpus: Corpus
    vectors: VectorSets
    options: JobOptions

    async def to_frame(self, kind: Kind, out: Folder | None) -> "pl.DataFrame":
        """Returns the job's table. With `out` the rows go to that folder, and are read back from it."""
        if out is None:
            tables = await sinks.to_memory(await self.task_for_memory())
            return to_frame(tables[kind])
        results = await self.to_folders({kind: out})
        return results.scan().collect()

    async def to_folders(self, folders: Mapping[Kind, Folder]) -> Results:
        """Writes the rows that the folders lack, and returns the first folder's results."""
        await self.runner.to_folders(await self.folder_job(folders), self.options.get("progress"))
        return load(next(iter(folders.values())))

    async def folder_job(self, folders: Mapping[Kind, Folder]) -> FolderJob:
        paths = {kind: Path(folder) for kind, folder in folders.items()}
        return await self.runner.folder_job(self.spec, self.corpus, paths, self.vectors, self._skips_too_long)

    async def task_for_memory(self) -> Task[RunSpec]:
        """Returns the task, with its rows checked unless that would only add a round trip to what may be a small call.

        The server checks each call of a score, a sweep or a capture before it runs any of it.
        """
        if isinstance(self.spec, ScoreSpec | SweepSpec | CaptureSpec) and not self._skips_too_long:
            return await self.runner.task(self.spec, self.corpus.first, self.vectors, self.options.get("progress"))
        return await self.checked_task()

    async def checked_task(self) -> Task[RunSpec]:
        progress = self.options.get("progress")
        return await self.runner.checked_task(
            self.spec, self.corpus.first, self.vectors, progress, self._skips_too_long
        )

    @property
    def _skips_too_long(self) -> bool:
        return self.options.get("skip_too_long", False)


async def corpus_of(
    prompts: Prompts, options: JobOptions, out: Folder | None = None, scored: bool = True, pairs: bool = False
) -> Corpus:
    """Returns the prompts with their labels, as `Corpus.of` reads them. Without `out`, its first block is all of it."""
    folder = None if out is None else Path(out)
    read = partial(Corpus.of, prompts, options.get("labels"), folder, scored, pairs)
    if is_frame(prompts):  # which may be lazy, and slow to read
        return await asyncio.to_thread(read)
    return read()


def make_cases(vectors: GridVectors, options: CaseOptions) -> tuple[Cases, VectorSets]:
    """Returns the cases, and the sets among `vectors`.

    A grid is over its `features`, or the names among `vectors` or, if there are none, every vector of those sets.
    """
    if isinstance(vectors, Vectors | Sae):
        vectors = [vectors]
    names: list[str] = []
    sets: list[Vectors | Sae] = []
    for member in listed(vectors or (), object, "vectors", "names or sets"):
        if isinstance(member, str):
            names.append(member)
        elif isinstance(member, Vectors | Sae):
            sets.append(member)
        else:
            raise SteerlineError(f"vectors must be a Vectors, or a list of names and sets; not {vectors!r:.60}")
    is_of_features = options.get("features") is not None
    if not names and not is_of_features and options.get("alphas") is not None:
        names = [name for vector_set in sets if isinstance(vector_set, Vectors) for name in vector_set]
    not_none = {name: value for name, value in options.items() if value is not None}
    return Cases(names, named=options.get("cases"), **only(GridOptions, not_none)), sets
