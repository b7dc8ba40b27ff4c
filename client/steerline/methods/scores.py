"""Scores: of prompts, under many cases, and of whole texts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from steerline.methods.common import Folder, GridVectors, Job, Methods, corpus_of, make_cases
from steerline.methods.options import LossOptions, ScoreOptions, SweepOptions, TextOptions, check_keywords, only
from steerline.runner.block import Prompts
from steerline_data.errors import SteerlineError
from steerline_data.specs import LossSpec, ScoreSpec, SweepSpec
from steerline_data.steer import Steer
from steerline_data.store.results import Results

if TYPE_CHECKING:
    import polars as pl


class ScoreMethods(Methods):
    async def score(
        self,
        prompts: Prompts,
        choices: Sequence[str] = (),
        *,
        out: Folder | None = None,
        **options: Unpack[ScoreOptions],
    ) -> "pl.DataFrame":
        """Returns the probability of each choice after each prompt."""
        check_keywords("score", options, ScoreOptions)
        job = await self._score_job(prompts, choices, out, options)
        return await job.to_frame("score", out)

    async def dump_scores(
        self, prompts: Prompts, choices: Sequence[str], out: Folder, **options: Unpack[ScoreOptions]
    ) -> Results:
        """Runs `score` into the folder `out`, and returns the folder without reading its rows."""
        check_keywords("dump_scores", options, ScoreOptions)
        job = await self._score_job(prompts, choices, out, options)
        return await job.to_folders({"score": out})

    async def _score_job(
        self, prompts: Prompts, choices: Sequence[str], out: Folder | None, options: ScoreOptions
    ) -> Job:
        spec = ScoreSpec(
            choices=choices,
            values=options.get("values", ()),
            steers=options.get("steers", ()),
            **only(TextOptions, options),
        )
        corpus = await corpus_of(prompts, options, out, pairs=not spec.choices)
        return Job(self.runner, spec, corpus, options.get("vectors"), options)

    async def sweep(
        self,
        prompts: Prompts,
        choices: Sequence[str] = (),
        vectors: GridVectors = None,
        *,
        out: Folder | None = None,
        **options: Unpack[SweepOptions],
    ) -> "pl.DataFrame":
        """Returns the scores under the baseline and each of `cases`, or each case of a grid.

        A grid is of the vectors x `layers` x `alphas`, or of an `sae`'s `features` x `alphas`.
        """
        check_keywords("sweep", options, SweepOptions)
        job = await self._sweep_job(prompts, choices, vectors, out, options)
        return await job.to_frame("sweep", out)

    async def dump_sweep(
        self,
        prompts: Prompts,
        choices: Sequence[str] = (),
        vectors: GridVectors = None,
        out: Folder | None = None,
        **options: Unpack[SweepOptions],
    ) -> Results:
        """Runs `sweep` into the folder `out`, and returns the folder without reading its rows."""
        check_keywords("dump_sweep", options, SweepOptions)
        if out is None:
            raise SteerlineError("dump_sweep needs out, a folder")
        job = await self._sweep_job(prompts, choices, vectors, out, options)
        return await job.to_folders({"sweep": out})

    async def _sweep_job(
        self, prompts: Prompts, choices: Sequence[str], vectors: GridVectors, out: Folder | None, options: SweepOptions
    ) -> Job:
        cases, sets = make_cases(vectors, options)
        spec = SweepSpec(
            cases,
            choices=choices,
            values=options.get("values", ()),
            logprobs=options.get("logprobs", True),
            **only(TextOptions, options),
        )
        corpus = await corpus_of(prompts, options, out, pairs=not spec.choices)
        return Job(self.runner, spec, corpus, sets, options)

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
        **options: Unpack[LossOptions],
    ) -> "pl.DataFrame":
        """Returns each text's mean nll, and its KL from the baseline, over the tokens `on`.

        Any `steers` are one case, named "steered".
        """
        check_keywords("loss", options, LossOptions)
        cases, sets = make_cases(vectors, options)
        spec = LossSpec(
            cases.with_steers(steers), on=on, per_token=per_token, window=window, **only(TextOptions, options)
        )
        corpus = await corpus_of(texts, options, out, scored=False)
        return await Job(self.runner, spec, corpus, sets, options).to_frame("loss", out)
