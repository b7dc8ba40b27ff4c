"""The runner: what the SDK's methods and the commands have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from steerline import wire
from steerline.connection import Connection
from steerline.records import Info
from steerline.runner import checks, sinks
from steerline.runner.corpus import Corpus
from steerline.runner.source import Source
from steerline.runner.start_token import sae_that_needs_bos, warn_of_start_token
from steerline.runner.streaming import FillStreamed, fill_by_blocks, stream_to_folders
from steerline.runner.task import OnProgress, Task
from steerline_data.prompt import listed
from steerline_data.sae import Sae
from steerline_data.specs import CaptureSpec, RunSpec, Spec, steers_of
from steerline_data.steer import Steer, saes_of
from steerline_data.store.manifest import Kind, Manifest, read_manifest
from steerline_data.vectors import Vectors

S = TypeVar("S", bound=Spec)
VectorSets = Vectors | Sae | Sequence[Vectors | Sae] | None


@dataclass(frozen=True)
class Runner:
    """A connection, and who writes a folder's shards: this process, or a cluster's workers."""

    connection: Connection
    fill: sinks.Fill = sinks.write_shards
    fill_streamed: FillStreamed | None = None  # by default this process reads, and hands `fill` each block

    async def info(self) -> Info:
        return wire.info_from_wire(await self.connection.info())

    async def task(
        self, spec: S, source: Source, vectors: VectorSets = None, progress: OnProgress | None = None
    ) -> Task[S]:
        steers = [*steers_of(spec), *(steer for prompt in source.prompts.values() for steer in prompt.steers)]
        sets = _sets_of(spec, steers, vectors)
        info = await self.info()
        checks.check_server(info)
        checks.check_sets(info, sets)
        checks.check_padding(info, source.unmasked)
        if sae := sae_that_needs_bos(spec, steers, sets, info):
            warn_of_start_token(sae, spec, steers)
            spec = replace(spec, bos=True)
        return Task(self.connection, info, spec, source, sets, progress)

    async def spec_as_run(self, spec: S, vectors: VectorSets) -> S:
        """The spec that `task` would run, for prompts with no steers of their own. It warns of nothing."""
        steers = steers_of(spec)
        if sae_that_needs_bos(spec, steers, _sets_of(spec, steers, vectors), await self.info()):
            return replace(spec, bos=True)
        return spec

    async def checked_task(
        self, spec: RunSpec, source: Source, vectors: VectorSets, progress: OnProgress | None, skip_too_long: bool
    ) -> Task[RunSpec]:
        """A task whose every row has been checked."""
        return await checks.check_rows(await self.task(spec, source, vectors, progress), skip_too_long)

    async def to_folders(
        self,
        spec: RunSpec,
        corpus: Corpus,
        folders: Mapping[Kind, Path],
        vectors: VectorSets,
        progress: OnProgress | None,
        skip_too_long: bool,
    ) -> Manifest:
        """The first folder's manifest."""
        task = await self.task(spec, corpus.first, vectors, progress)
        if corpus.streamed:
            fill = self.fill_streamed or partial(fill_by_blocks, self.fill)
            return await stream_to_folders(task, corpus, folders, fill, skip_too_long)
        await sinks.to_folders(await checks.check_rows(task, skip_too_long), folders, self.fill)
        return read_manifest(next(iter(folders.values())))


def _sets_of(spec: Spec, steers: Sequence[Steer], vectors: VectorSets) -> tuple[Vectors | Sae, ...]:
    """Returns the sets that are given, and the SAEs that the call holds itself, each once."""
    given = [vectors] if isinstance(vectors, Vectors | Sae) else vectors or ()
    held = [*listed(given, Vectors | Sae, "vectors", "Vectors"), *saes_of(steers)]
    if isinstance(spec, CaptureSpec) and isinstance(spec.encode, Sae):
        held.append(spec.encode)
    return tuple({one.hash: one for one in held}.values())
