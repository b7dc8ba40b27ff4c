"""Scores under patches: exact, or estimated and then verified."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from steerline.methods.common import Folder, Job, Methods, corpus_of
from steerline.methods.options import ScoreOptions, TextOptions, check_keywords, only
from steerline.runner.block import Prompts
from steerline.runner.corpus import Corpus
from steerline.runner.verification import Verification, as_one_stage, points_to_verify
from steerline_data.layers import LayerSpec
from steerline_data.patching import HeadSets, parse_head_sets
from steerline_data.sites import DEFAULT_SITE, HeadSpec
from steerline_data.specs import PatchSpec
from steerline_data.store.results import load

if TYPE_CHECKING:
    import polars as pl


class PatchMethods(Methods):
    async def patch(
        self,
        prompts: Prompts,
        sources: Prompts,
        choices: Sequence[str] = (),
        *,
        site: str | None = None,
        by: str | Sequence[str] | None = None,
        layers: LayerSpec = "all",
        heads: HeadSpec = (),
        cells: HeadSets | None = None,
        positions: str | None = None,
        method: str = "exact",
        verify: int | None = None,
        reverse: bool = False,
        out: Folder | None = None,
        **options: Unpack[ScoreOptions],
    ) -> "pl.DataFrame":
        """Returns each prompt's scores with its source's states put in, at one point of a grid at a time.

        The grid is by default of `resid_post`, by layer and position. With `cells`, which are named sets of heads, it
        has a point for each. The methods "gradient" and "integrated" estimate every point, and run the `verify`
        largest exactly: by default 20. `reverse` swaps the two texts.
        """
        check_keywords("patch", options, ScoreOptions)
        head_sets = parse_head_sets(cells)
        spec = PatchSpec(
            choices=choices,
            values=options.get("values", ()),
            site=default_site(head_sets) if site is None else site,
            by=default_axes(head_sets) if by is None else by,
            layers=layers,
            heads=heads,
            cells=head_sets,
            positions=positions,
            method=method,
            steers=options.get("steers", ()),
            **only(TextOptions, options),
        )
        verified = points_to_verify(spec, verify)
        unpaired = await corpus_of(prompts, options)
        corpus = Corpus.whole(unpaired.first.with_sources(sources, reverse))
        job = Job(self.runner, spec, corpus, options.get("vectors"), options)
        if spec.is_estimated:
            return await _estimate(job, verified, out)
        return await job.to_frame("patch", out)


def default_site(cells: HeadSets) -> str:
    return "heads" if cells else DEFAULT_SITE


def default_axes(cells: HeadSets) -> Sequence[str]:
    return () if cells else ("layer", "position")


async def _estimate(job: Job, verified: int, out: Folder | None) -> "pl.DataFrame":
    progress = job.options.get("progress")
    verification = Verification(verified, as_one_stage(progress, verifies=verified > 0))
    if out is None:
        results = await verification.to_memory(await job.checked_task())
    else:
        await verification.to_folder(await job.folder_job({"patch": out}), job.runner.fill)
        results = load(out)
    if progress:  # there may have been nothing to verify
        pairs = len(job.corpus.first)
        progress(pairs, pairs)
    return results.scan().collect()
