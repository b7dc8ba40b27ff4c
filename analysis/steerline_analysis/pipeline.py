"""The phases in order over a run's folder. Each step is computed when first needed, from the stored files alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy.special import logsumexp

from steerline_analysis.directions import Extraction, extract_directions, filter_pairs
from steerline_analysis.inference import Floats
from steerline_analysis.jobs import Job, SweepJob, rate_job, read_jobs
from steerline_analysis.layer_choice import LayerChoice, choose_layer
from steerline_analysis.prompts import spellings
from steerline_analysis.purify import Purification, purify_directions
from steerline_analysis.run_folder import RunFolder
from steerline_analysis.steering import PUSHES, assign_sets, item_shifts
from steerline_analysis.study_file import Concept
from steerline_analysis.sweep_plan import SweepPlan
from steerline_data.errors import SteerlineError, about
from steerline_data.folds import assign_folds


@dataclass(frozen=True)
class Reading:
    """Phase I for one concept."""

    pairs: pl.DataFrame
    """`pair`, `kept`, `fold`, each side's probability of the positive label, and the labels' `mass`."""
    kept_differences: Floats
    extraction: Extraction


class Pipeline:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.study, self.spec = run, run.study, run.study.spec
        self.reads, self.rate = read_jobs(self.study), rate_job(self.study)
        self.families: dict[str, str] = dict(self.study.vignettes["id", "family"].iter_rows())

    def stages(self) -> Iterator[Sequence[Job]]:
        """The model work, a stage at a time: a stage is planned from the results of those before it."""
        yield [*self.reads.values(), self.rate]
        yield list(self.scan.values())
        yield list(self.controls.values())

    @cached_property
    def readings(self) -> dict[str, Reading]:
        return {concept.name: self._read(concept) for concept in self.spec.concepts}

    @cached_property
    def purification(self) -> Purification:
        return purify_directions({name: self.readings[name].extraction.directions for name in self.spec.terms})

    @cached_property
    def vignettes(self) -> pl.DataFrame:
        """The study's vignettes with their `rating`, its `mass`, their `set` and their `half`."""
        scores = self.run.open(self.rate)[0].scan().sort("row").select(rating="expected", mass="mass").collect()
        return assign_sets(self.study.vignettes.hstack(scores), self.spec.rating, self.spec.settings)

    @cached_property
    def scan(self) -> dict[str, SweepJob]:
        return self._plan().scan()

    @cached_property
    def choice(self) -> LayerChoice:
        scan, random = ({k: self.shifts(self.scan[f"{s}-{k}"], "choose") for k in PUSHES} for s in ("scan", "random"))
        return choose_layer(self.spec, scan, random)

    @cached_property
    def controls(self) -> dict[str, SweepJob]:
        return {} if self.choice.best is None else self._plan().controls(self.choice.best)

    def sweep(self, job: SweepJob, half: str | None = None) -> pl.DataFrame:
        table = self.run.open(job)[0].scan().drop("probs", "logprobs").collect()
        return table.join(self.vignettes.filter(half=half), on="id", how="semi") if half else table

    def shifts(self, job: SweepJob, half: str) -> pl.DataFrame:
        return item_shifts(self.sweep(job, half), self.families)

    def _plan(self) -> SweepPlan:
        pure = self.purification.directions
        return SweepPlan(self.spec, self.vignettes, pure, self.run.settle)

    def _read(self, concept: Concept) -> Reading:
        settings, records = self.spec.settings, self.study.pairs[concept.name]
        activations, scored = self.run.open(self.reads[concept.name])
        scores = scored.scan().sort("row").collect()
        logprobs = np.array(scores["logprobs"].to_list())
        positive = np.isin(scored.manifest.request["choices"], spellings(concept.labels.positive))
        log_odds = (logsumexp(logprobs[:, positive], axis=1) - logsumexp(logprobs[:, ~positive], axis=1)).reshape(-1, 2)
        kept = filter_pairs(log_odds, settings.filter)
        with about(concept.name):
            folds = assign_folds([record.cells.values() for record in records], settings.folds, settings.seed)
        if len(np.unique(folds[kept])) < 2:
            ranked = filter_pairs(log_odds, "ranked").sum()
            raise SteerlineError(
                f"The `{settings.filter}` filter keeps {kept.sum()} of {len(kept)} pairs of {concept.name}, too few "
                f"to cross-validate; the model ranks {ranked} of them rightly. Change settings.filter (`ranked` or "
                "`none`; --as-published sets `strict`), or the concept's question."
            )
        states = activations.to_numpy()
        differences = states[0::2] - states[1::2]
        del states
        extraction = extract_directions(differences, kept, folds)
        if not extraction.directions.any():
            raise SteerlineError(f"The two sides of {concept.name}'s pairs give the same states at every layer.")
        shares = np.exp(-np.logaddexp(0, -log_odds))
        pairs = pl.DataFrame(
            {
                "pair": [record.id for record in records],
                "kept": kept,
                "fold": folds,
                "p_positive": shares[:, 0],
                "p_negative": shares[:, 1],
                "mass": scores["mass"].to_numpy().reshape(-1, 2).mean(axis=1),
            }
        )
        return Reading(pairs, differences[kept], extraction)
