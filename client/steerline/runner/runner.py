"""The runner: what the SDK's methods and the commands have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from steerline import wire
from steerline.connection import Connection
from steerline.records import Info
from steerline.runner import checks
from steerline.runner.block import PromptBlock
from steerline.runner.corpus import Corpus
from steerline.runner.folders import Fill, FolderJob, fill_by_blocks, fill_folders
from steerline.runner.start_token import sae_that_needs_bos, warn_of_start_token
from steerline.runner.task import OnProgress, Task
from steerline_data.sae import Sae
from steerline_data.specs import AttentionSpec, CaptureSpec, PatchSpec, RunSpec, Spec, monitors_of, steers_of
from steerline_data.steer import Steer
from steerline_data.store.manifest import Kind, Manifest
from steerline_data.validation import listed
from steerline_data.vectors import Vectors

S = TypeVar("S", bound=Spec)
VectorSets = Vectors | Sae | Sequence[Vectors | Sae] | None


@dataclass(frozen=True)
class Runner:
    """Makes the tasks of one connection, and runs them into folders."""

    connection: Connection
    fill: Fill = fill_by_blocks  # who writes a folder's shards: this process, or a cluster's workers

    async def info(self) -> Info:
        return wire.info_from_wire(await self.connection.info())

    async def task(
        self, spec: S, block: PromptBlock, vectors: VectorSets = None, progress: OnProgress | None = None
    ) -> Task[S]:
        """Returns a task whose server and vectors have been checked, but not its rows."""
        prompts_steers = [steer for prompt in block.prompts.values() for steer in prompt.steers]
        steers = [*steers_of(spec), *prompts_steers]
        sets = _sets_of(spec, steers, vectors)
        info = await self.info()
        checks.check_server(info)
        checks.check_sets(info, sets)
        checks.check_padding(info, block.unmasked)
        if sae := sae_that_needs_bos(spec, steers, sets, info):
            warn_of_start_token(sae, spec, steers)
            spec = replace(spec, bos=True)
        return Task(self.connection, info, _all_layers_named(spec, info), block, sets, progress)

    async def spec_as_run(self, spec: S, vectors: VectorSets) -> S:
        """Returns the spec with the start token that `task` would add for the spec's own SAEs. It warns of nothing."""
        steers = steers_of(spec)
        sets = _sets_of(spec, steers, vectors)
        if sae_that_needs_bos(spec, steers, sets, await self.info()):
            return replace(spec, bos=True)
        return spec

    async def checked_task(
        self, spec: RunSpec, block: PromptBlock, vectors: VectorSets, progress: OnProgress | None, skip_too_long: bool
    ) -> Task[RunSpec]:
        """Returns a task whose every row has been checked."""
        task = await self.task(spec, block, vectors, progress)
        return await checks.check_rows(task, skip_too_long)

    async def folder_job(
        self, spec: RunSpec, corpus: Corpus, folders: Mapping[Kind, Path], vectors: VectorSets, skip_too_long: bool
    ) -> FolderJob:
        """Returns a job that has touched no folder yet. Unless its corpus is streamed, every row has been checked."""
        task = await self.task(spec, corpus.first, vectors)
        return await FolderJob.begin(task, corpus, folders, skip_too_long)

    async def to_folders(self, job: FolderJob, progress: OnProgress | None) -> Manifest:
        """Writes the shards that the job's folders lack, and returns the first folder's manifest."""
        reporting = replace(job, task=replace(job.task, progress=progress))
        return await fill_folders(reporting, self.fill)


def _all_layers_named(spec: S, info: Info) -> S:
    """Where only some of the model's layers have what the spec reads, returns it with those in place of "all"."""
    if not isinstance(spec, AttentionSpec | CaptureSpec | PatchSpec) or spec.layers != "all":
        return spec
    if isinstance(spec, PatchSpec) and spec.cells:  # which name their own layers
        return spec
    layers = info.attention_layers if isinstance(spec, AttentionSpec) else info.layers_with(spec.site)
    if len(layers) in (0, info.layers):  # with none, the server says what the model has
        return spec
    return replace(spec, layers=layers)


def _sets_of(spec: Spec, steers: Sequence[Steer], vectors: VectorSets) -> tuple[Vectors | Sae, ...]:
    """Returns the sets that are given, and the SAEs in the call's steers, monitors and `encode`."""
    saes_or_names = [steer.sae for steer in steers]
    saes_or_names += [monitor.sae for monitor in monitors_of(spec)]
    if isinstance(spec, CaptureSpec):
        saes_or_names.append(spec.encode)
    return distinct_sets(vectors, saes_or_names)


def distinct_sets(vectors: VectorSets, saes_or_names: Sequence[Sae | str | None]) -> tuple[Vectors | Sae, ...]:
    """Returns the sets that are given, and the SAEs that a call holds itself and does not just name, each once."""
    if isinstance(vectors, Vectors | Sae):
        vectors = [vectors]
    sets = list(listed(vectors or (), Vectors | Sae, "vectors", "Vectors"))
    sets += [sae for sae in saes_or_names if isinstance(sae, Sae)]
    by_hash = {vector_set.hash: vector_set for vector_set in sets}
    return tuple(by_hash.values())
