"""Scores: of prompts, under many cases, of whole texts, and under patches."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from steerline.methods.common import CaseOptions, Folder, GridVectors, Methods, corpus_of, make_cases
from steerline.runner import sinks
from steerline.runner.corpus import Corpus
from steerline.runner.runner import VectorSets
from steerline.runner.source import Prompts
from steerline.runner.task import OnProgress
from steerline_data.errors import SteerlineError
from steerline_data.labels import Labels
from steerline_data.layers import LayerSpec
from steerline_data.sites import DEFAULT_SITE, HeadSpec
from steerline_data.specs import LossSpec, PatchSpec, ScoreSpec, SweepSpec, TemplateOptions
from steerline_data.steer import Steer
from steerline_data.store.results import Results, load, to_frame

if TYPE_CHECKING:
    import polars as pl


class ScoreMethods(Methods):
    async def score(
        self,
        prompts: Prompts,
        choices: Sequence[str] = (),
        *,
        values: Sequence[float] = (),
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        template_options: TemplateOptions = None,
        bos: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> "pl.DataFrame":
        """The probability of each choice after each prompt."""
        spec = ScoreSpec(choices=choices, values=values, steers=steers, template_options=template_options, bos=bos)
        corpus = await corpus_of(prompts, labels, pairs=not spec.choices)
        task = await self.runner.task(spec, corpus.first, vectors, progress)
        return to_frame((await sinks.to_memory(task))["score"])

    async def dump_scores(
        self,
        prompts: Prompts,
        choices: Sequence[str],
        out: Folder,
        *,
        values: Sequence[float] = (),
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        skip_too_long: bool = False,
        template_options: TemplateOptions = None,
        bos: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> Results:
        """`score` into a folder, resuming if it was interrupted."""
        spec = ScoreSpec(choices=choices, values=values, steers=steers, template_options=template_options, bos=bos)
        corpus = await corpus_of(prompts, labels, out, pairs=not spec.choices)
        await self.runner.to_folders(spec, corpus, {"score": Path(out)}, vectors, progress, skip_too_long)
        return load(out)

    async def sweep(
        self,
        prompts: Prompts,
        choices: Sequence[str] = (),
        vectors: GridVectors = None,
        *,
        values: Sequence[float] = (),
        logprobs: bool = True,
        template_options: TemplateOptions = None,
        bos: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
        **cases: Unpack[CaseOptions],
    ) -> "pl.DataFrame":
        """Scores under the baseline and under each of `cases`, or each of the vectors x `layers` x `alphas`."""
        made, sets = make_cases(vectors, cases)
        spec = SweepSpec(
            made, choices=choices, values=values, logprobs=logprobs, template_options=template_options, bos=bos
        )
        corpus = await corpus_of(prompts, labels, pairs=not spec.choices)
        task = await self.runner.task(spec, corpus.first, sets, progress)
        return to_frame((await sinks.to_memory(task))["sweep"])

    async def dump_sweep(
        self,
        prompts: Prompts,
        choices: Sequence[str] = (),
        vectors: GridVectors = None,
        out: Folder | None = None,
        *,
        values: Sequence[float] = (),
        logprobs: bool = True,
        skip_too_long: bool = False,
        template_options: TemplateOptions = None,
        bos: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
        **cases: Unpack[CaseOptions],
    ) -> Results:
        """`sweep` into the folder `out`, resuming if it was interrupted."""
        if out is None:
            raise SteerlineError("dump_sweep needs out, a folder")
        made, sets = make_cases(vectors, cases)
        spec = SweepSpec(
            made, choices=choices, values=values, logprobs=logprobs, template_options=template_options, bos=bos
        )
        corpus = await corpus_of(prompts, labels, out, pairs=not spec.choices)
        await self.runner.to_folders(spec, corpus, {"sweep": Path(out)}, sets, progress, skip_too_long)
        return load(out)

    async def loss(
        self,
        texts: Prompts,
        *,
        on: str = "1:",
        per_token: bool = False,
        window: int | None = None,
        steers: Sequence[Steer] = (),
        vectors: GridVectors = None,
        out: Folder | None = None,
        skip_too_long: bool = False,
        template_options: TemplateOptions = None,
        bos: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
        **cases: Unpack[CaseOptions],
    ) -> "pl.DataFrame":
        """Each text's mean nll and KL from the baseline, over the tokens `on`. `steers` are one case, "steered"."""
        made, sets = make_cases(vectors, cases)
        spec = LossSpec(
            made.with_steers(steers),
            on=on,
            per_token=per_token,
            window=window,
            template_options=template_options,
            bos=bos,
        )
        corpus = await corpus_of(texts, labels, out, scored=False)
        return await self._frame("loss", spec, corpus, sets, progress, out, skip_too_long)

    async def patch(
        self,
        prompts: Prompts,
        sources: Prompts,
        choices: Sequence[str] = (),
        *,
        site: str = DEFAULT_SITE,
        by: str | Sequence[str] = ("layer", "position"),
        layers: LayerSpec = "all",
        heads: HeadSpec = (),
        positions: str | None = None,
        reverse: bool = False,
        values: Sequence[float] = (),
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        out: Folder | None = None,
        skip_too_long: bool = False,
        template_options: TemplateOptions = None,
        bos: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> "pl.DataFrame":
        """Scores each prompt with its source's states put in, one cell at a time. `reverse` swaps the two texts."""
        spec = PatchSpec(
            choices=choices,
            values=values,
            site=site,
            by=by,
            layers=layers,
            heads=heads,
            positions=positions,
            steers=steers,
            template_options=template_options,
            bos=bos,
        )
        pairs = (await corpus_of(prompts, labels)).first.with_sources(sources, reverse)
        return await self._frame("patch", spec, Corpus(lambda _: [pairs], None), vectors, progress, out, skip_too_long)
