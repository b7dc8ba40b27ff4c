"""The phases in order over a run's folder. Each step is computed when first needed, from the stored files alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np
import polars as pl

from steerline_analysis.phases.directions import Extraction, extract_directions, filter_pairs, unit_rows
from steerline_analysis.phases.layer_choice import ByPush, LayerChoice, choose_layer
from steerline_analysis.phases.purify import Purification, purify_directions
from steerline_analysis.phases.steering import PURE, PUSHES, assign_sets, vignette_shifts
from steerline_analysis.run.answers import label_log_odds
from steerline_analysis.run.folder import RunFolder
from steerline_analysis.run.interchange_plan import InterchangePlan
from steerline_analysis.run.jobs import (
    CasesJob,
    LensJob,
    ReadJob,
    StatesJob,
    StudyJob,
    SweepJob,
    rate_job,
    read_jobs,
    readout_jobs,
    story_job,
)
from steerline_analysis.run.sweep_plan import SweepPlan
from steerline_analysis.statistics.inference import Floats
from steerline_analysis.study.file import Concept, PairFilter
from steerline_data.errors import SteerlineError, error_context
from steerline_data.folds import assign_folds
from steerline_data.store.results import Results
from steerline_data.vectors import Vectors

LENS_TOKENS = 5


@dataclass(frozen=True)
class ConceptReading:
    """Phase I for one concept."""

    pairs: pl.DataFrame
    """`pair`, `kept`, `fold`, each side's probability of the positive label, and the labels' `mass`."""
    kept_differences: Floats
    """[kept pairs, layers, hidden]"""
    extraction: Extraction


class Pipeline:
    """Plans a run's jobs, and applies the phases to their results.

    A study of version 1, and a run of an earlier format, ask of the model only what they did then, so that finished
    runs stay whole.
    """

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.study = run.study
        self.spec = run.study.spec
        self.read_jobs = read_jobs(self.study)
        self.rate_job = rate_job(self.study)
        self.readout_jobs = readout_jobs(self.study) if self.spec.version > 1 else {}
        self.tested_questions = list(self.spec.question_kinds) if self.spec.version > 1 else []
        """The rating questions under which every direction is tried at the tested layer."""
        is_current = self.spec.version > 1 and run.manifest.format_version > 2
        self.has_interchange = is_current and run.manifest.span_fault is None
        self.least_effect = self.spec.bounds.least_effect if is_current else 0.0
        """What each factor's push must move the rating by, for a layer to qualify."""
        self.family_of_vignette: dict[str, str] = dict(self.study.vignettes["id", "family"].iter_rows())
        self._specificity: dict[str, dict[str, CasesJob]] = {}

    def stages(self) -> Iterator[tuple[str, Sequence[StudyJob]]]:
        """Yields each stage's title and jobs. Do a stage before asking for the next, which is planned from it."""
        yield "Reading pairs and vignettes", [*self.read_jobs.values(), *self.readout_jobs.values(), self.rate_job]
        scanning: list[StudyJob] = list(self.scan.values())
        if self.lens_job:
            scanning.append(self.lens_job)
        yield "Steering every layer", scanning
        yield "Testing the chosen layer", list(self.controls.values())
        for question in self.tested_questions:
            yield f"Reading the states under the rating of {question}", [self.plan.rated_states(question)]
            yield f"Steering the rating of {question}", list(self.specificity(question).values())
        if self.has_interchange:
            yield from self._interchange_stages()

    def _interchange_stages(self) -> Iterator[tuple[str, Sequence[StudyJob]]]:
        yield "Reading the placebos' stories", [story_job(self.study, name) for name in self.spec.matched_names]
        plans = self.interchange.values()
        yield "Measuring each sentence's dose", [plan.sentence_states for plan in plans]
        yield "Pushing on each sentence, layer by layer", [job for plan in plans for job in plan.screen.jobs.values()]
        tests = [experiment for plan in plans for experiment in plan.tests]
        # Under one question the factors share vignettes, which the server's cache then still holds.
        tests.sort(key=attrgetter("question"))
        yield "Testing each sentence's best layer", [job for experiment in tests for job in experiment.jobs.values()]

    @cached_property
    def readings(self) -> dict[str, ConceptReading]:
        return {concept.name: self._read(concept) for concept in self.spec.concepts}

    @cached_property
    def raw_directions(self) -> dict[str, Floats]:
        """Each concept's directions [layers, hidden], before purifying."""
        return {name: reading.extraction.directions for name, reading in self.readings.items()}

    @cached_property
    def purification(self) -> Purification:
        return purify_directions({name: self.raw_directions[name] for name in self.spec.terms})

    @cached_property
    def directions(self) -> dict[str, Floats]:
        """The raw directions, and each term's purified ones, under their names in a vector set."""
        pure = {name + PURE: directions for name, directions in self.purification.directions.items()}
        return self.raw_directions | pure

    @cached_property
    def story_directions(self) -> dict[str, Floats]:
        """The target's and the factors' directions from the mean over each story's own tokens. No filter applies."""
        if not self.readout_jobs:
            return {}
        return {name: self._story_direction(name) for name in (self.spec.target.name, *self.spec.factor_names)}

    @cached_property
    def interchange(self) -> dict[str, InterchangePlan]:
        """Each factor's plan, or none in a run without the interchange."""
        if not self.has_interchange:
            return {}
        directions = self.story_directions | {name: self._story_direction(name) for name in self.spec.matched_names}
        return {name: InterchangePlan(self.run, name, self.vignettes, directions) for name in self.spec.factor_names}

    @cached_property
    def vignettes(self) -> pl.DataFrame:
        """The study's vignettes with their `rating`, its `mass`, their `set` and `half`, and whether `steered`."""
        [scores] = self.run.open(self.rate_job)
        ratings = scores.scan().sort("row").select(rating="expected", mass="mass").collect()
        return assign_sets(self.study.vignettes.hstack(ratings), self.spec.rating, self.spec.settings)

    @cached_property
    def plan(self) -> SweepPlan:
        matched = {name: self.raw_directions[name] for name in self.spec.matched_names}
        return SweepPlan(self.spec, self.vignettes, self.purification.directions, matched, self.run.settle)

    @cached_property
    def scan(self) -> dict[str, SweepJob]:
        return self.plan.scan()

    @cached_property
    def lens_job(self) -> LensJob | None:
        if self.spec.version == 1:
            return None
        return LensJob(name="lens", prompts=[], vectors=self.run.settle(Vectors(self.directions)), tokens=LENS_TOKENS)

    @cached_property
    def choice(self) -> LayerChoice:
        def choosing_shifts(purpose: str) -> ByPush:
            return {push: self.shifts(self.scan[f"{purpose}-{push}"], "choose") for push in PUSHES}

        matched = choosing_shifts("matched") if self.spec.matched_placebos else None
        controls = {
            control.name: choosing_shifts(f"control.{control.name}")
            for control in self.spec.control_questions
            if f"control.{control.name}-amplify" in self.scan
        }
        return choose_layer(
            self.spec, choosing_shifts("scan"), choosing_shifts("random"), matched, controls, self.least_effect
        )

    @cached_property
    def controls(self) -> dict[str, SweepJob]:
        return {} if self.choice.best is None else self.plan.controls(self.choice.best)

    def specificity(self, question: str) -> dict[str, CasesJob]:
        """Returns a rating question's sweeps at the tested layer. They need that question's `rated_states`."""
        if question not in self._specificity:
            layer = self.choice.tested
            mean = self.states(self.plan.rated_states(question))[:, layer].mean(axis=0, dtype=np.float64)
            jobs = self.plan.specificity(question, layer, mean)
            if question == self.spec.target.name and self.choice.best is not None:
                null = self.plan.null_to_mean(layer, mean)
                jobs[null.name] = null
            self._specificity[question] = jobs
        return self._specificity[question]

    @cached_property
    def sweeps(self) -> dict[str, SweepJob | CasesJob]:
        """All the run's sweeps, by name."""
        sweeps: dict[str, SweepJob | CasesJob] = {**self.scan, **self.controls}
        for question in self.tested_questions:
            sweeps.update(self.specificity(question))
        for plan in self.interchange.values():
            for experiment in (plan.screen, *plan.tests):
                sweeps.update({job.name: job for job in experiment.jobs.values()})
        return sweeps

    def states(self, job: ReadJob | StatesJob) -> Floats:
        """Returns the job's states [prompts, layers, hidden]."""
        activations, *_ = self.run.open(job)
        return activations.to_numpy()

    def sweep(self, job: SweepJob | CasesJob, half: str | None = None) -> pl.DataFrame:
        """Returns the job's table, for one half of the families or for both."""
        [results] = self.run.open(job)
        table = results.scan().drop("probs", "logprobs").collect()
        if half is None:
            return table
        return table.join(self.vignettes.filter(half=half), on="id", how="semi")

    def shifts(self, job: SweepJob | CasesJob, half: str) -> pl.DataFrame:
        return vignette_shifts(self.sweep(job, half), self.family_of_vignette)

    def _story_direction(self, concept: str) -> Floats:
        differences = self.run.differences(story_job(self.study, concept))
        return unit_rows(differences.mean(axis=0, dtype=np.float64))

    def _read(self, concept: Concept) -> ConceptReading:
        settings = self.spec.settings
        pairs = self.study.pairs[concept.name]
        job = self.read_jobs[concept.name]
        _activations, scores = self.run.open(job)
        answers = _label_answers(scores, concept)
        rule = self._filter_rule(concept)
        kept = filter_pairs(answers.log_odds, rule)
        with error_context(concept.name):
            folds = assign_folds([pair.cells.values() for pair in pairs], settings.folds, settings.seed)
        if len(np.unique(folds[kept])) < 2:
            ranked = filter_pairs(answers.log_odds, "ranked").sum()
            raise SteerlineError(
                f"The `{rule}` filter keeps {kept.sum()} of {len(kept)} pairs of {concept.name}, too few "
                f"to cross-validate; the model ranks {ranked} of them rightly. Change settings.filter (`ranked` or "
                "`none`; --as-published sets `strict`), or the concept's question."
            )

        differences = self.run.differences(job)
        extraction = extract_directions(differences, kept, folds)
        if not extraction.directions.any():
            raise SteerlineError(f"The two sides of {concept.name}'s pairs give the same states at every layer.")
        p_positive, p_negative = np.exp(-np.logaddexp(0, -answers.log_odds)).T  # the sigmoid, for each side
        table = pl.DataFrame(
            {
                "pair": [pair.id for pair in pairs],
                "kept": kept,
                "fold": folds,
                "p_positive": p_positive,
                "p_negative": p_negative,
                "mass": answers.mass.mean(axis=1),
            }
        )
        return ConceptReading(table, differences[kept], extraction)

    def _filter_rule(self, concept: Concept) -> PairFilter:
        # A matched placebo is no part of the paper's method, and must not stop it under the paper's strict filter.
        if self.spec.settings.filter == "strict" and concept in self.spec.matched_placebos:
            return "ranked"
        return self.spec.settings.filter


@dataclass(frozen=True)
class _LabelAnswers:
    log_odds: Floats
    """[pairs, 2 sides]: of the positive label against the negative one, each summed over its spellings."""
    mass: Floats
    """[pairs, 2 sides]: the probability of the two labels together."""


def _label_answers(scores: Results, concept: Concept) -> _LabelAnswers:
    table = scores.scan().sort("row").collect()
    logprobs = np.array(table["logprobs"].to_list())  # [prompts, choices]
    log_odds = label_log_odds(logprobs, scores, concept.labels)
    return _LabelAnswers(log_odds.reshape(-1, 2), table["mass"].to_numpy().reshape(-1, 2))
