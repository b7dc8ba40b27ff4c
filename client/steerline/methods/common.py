"""What the methods share."""

import asyncio
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from steerline.runner import sinks
from steerline.runner.corpus import Corpus
from steerline.runner.runner import Runner, VectorSets
from steerline.runner.source import Prompts
from steerline.runner.task import OnProgress
from steerline_data.cases import Cases, NamedCases
from steerline_data.errors import SteerlineError
from steerline_data.labels import Labels
from steerline_data.layers import LayerSpec
from steerline_data.prompt import listed
from steerline_data.readers.formats.frames import is_frame
from steerline_data.sae import Sae
from steerline_data.sites import HeadSpec
from steerline_data.specs import RunSpec
from steerline_data.steer import Steer
from steerline_data.store.manifest import Kind
from steerline_data.store.results import load, to_frame
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    import polars as pl

Folder = str | os.PathLike[str]
GridVectors = Vectors | Sae | Sequence[Vectors | Sae | str] | None


class CaseOptions(TypedDict, total=False):
    """Either `cases`, or a grid of the vectors x `layers` x `alphas`, whose steers have the other fields."""

    cases: NamedCases | None
    background: Sequence[Steer]
    alphas: Sequence[float]
    layers: LayerSpec
    op: str
    scale: str
    positions: str
    site: str
    heads: HeadSpec


def make_cases(vectors: GridVectors, options: CaseOptions) -> tuple[Cases, VectorSets]:
    """A grid is over the names among `vectors` or, if there are none, over every vector of the sets there."""
    if unknown := sorted(options.keys() - CaseOptions.__optional_keys__):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    given = (
        [vectors] if isinstance(vectors, Vectors | Sae) else listed(vectors or (), object, "vectors", "names or sets")
    )
    names, sets = [one for one in given if isinstance(one, str)], [one for one in given if not isinstance(one, str)]
    if not all(isinstance(one, Vectors | Sae) for one in sets):
        raise SteerlineError(f"vectors must be a Vectors, or a list of names and sets; not {vectors!r:.60}")
    if not names and options.get("alphas") is not None:
        names = [name for one in sets if isinstance(one, Vectors) for name in one]
    grid = {name: value for name, value in options.items() if name != "cases" and value is not None}
    return Cases(names, named=options.get("cases"), **grid), sets  # type: ignore[arg-type]


class Methods:
    runner: Runner

    async def _frame(
        self,
        kind: Kind,
        spec: RunSpec,
        corpus: Corpus,
        vectors: VectorSets,
        progress: OnProgress | None,
        out: Folder | None,
        skip_too_long: bool,
    ) -> "pl.DataFrame":
        if out is None:
            task = await self.runner.checked_task(spec, corpus.first, vectors, progress, skip_too_long)
            return to_frame((await sinks.to_memory(task))[kind])
        await self.runner.to_folders(spec, corpus, {kind: Path(out)}, vectors, progress, skip_too_long)
        return load(out).scan().collect()


async def corpus_of(
    prompts: Prompts, labels: Labels | None, out: Folder | None = None, scored: bool = True, pairs: bool = False
) -> Corpus:
    """Without `out`, its first block is all of it. Without `scored`, its prompts have no choices."""
    read = partial(Corpus.of, prompts, labels, None if out is None else Path(out), scored, pairs)
    return await asyncio.to_thread(read) if is_frame(prompts) else read()
