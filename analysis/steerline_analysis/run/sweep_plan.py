"""The sweeps of phase IV: a scan of every layer, then the controls at the tested one.

A sweep over a grid is named `<purpose>-<intervention>`. The purposes, each with the half of the families that it takes:

    scan                 both     the terms' purified directions, at every layer
    random, matched      choose   random directions and the matched placebos, at every layer
    control.<question>   choose   the factors under a control question, at every layer
    null                 test     random directions, at the best layer
    dose, reversed       test     the terms at other doses and on a reversed scale, at the best layer

`test.<question>-<set>` tries every direction under every intervention of that set, at the tested layer.

Jobs on the same prompts are adjacent, so that the server's prefix cache still holds those prompts.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import polars as pl

from steerline_analysis.phases.directions import unit_rows
from steerline_analysis.phases.steering import PURE, PUSHES, SCANNED, SETS, SIGN, set_of
from steerline_analysis.run.jobs import CasesJob, StatesJob, SweepJob
from steerline_analysis.statistics.inference import Floats
from steerline_analysis.study.data import Study
from steerline_analysis.study.file import StudyFile
from steerline_analysis.study.prompts import rating_prompt
from steerline_data.prompt import Prompt
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors

RANDOM_TO_CHOOSE = 3
RANDOM_TO_TEST = 39
"""The fewest among which beating all is a two-sided 5% test."""
DOSES = (0.25, 0.5, 1.0, 2.0)
"""Multiples of the study's alpha."""


@dataclass(frozen=True)
class _Operation:
    """The fields of a `Steer` that an intervention decides."""

    op: str
    alpha: float
    scale: str


@dataclass(frozen=True)
class SweepPlan:
    spec: StudyFile
    vignettes: pl.DataFrame
    """With their `set`, `half` and `steered`."""
    pure: Mapping[str, Floats]
    """Each term's purified directions [layers, hidden]."""
    matched: Mapping[str, Floats]
    """The matched placebos' directions. They are not purified, which would take their answer words out of them."""
    settle: Callable[[Vectors], Vectors]
    """Swaps a vector set for a stored one that differs by rounding alone."""

    def scan(self) -> dict[str, SweepJob]:
        """Returns the sweeps that choose a layer. They cover the layers at which no direction is zero."""
        is_nonzero = [directions.any(axis=1) for directions in (*self.pure.values(), *self.matched.values())]
        layers = np.flatnonzero(np.all(is_nonzero, axis=0)).tolist()
        rivals = {"random": self._random_vectors(RANDOM_TO_CHOOSE, layers)}
        if self.matched:
            rivals["matched"] = self.settle(Vectors(self.matched))
        jobs = []
        for intervention in SCANNED:
            jobs.append(self._grid_job("scan", intervention, None, self._pure_vectors, layers))
            if intervention in PUSHES:
                for purpose, vectors in rivals.items():
                    jobs.append(self._grid_job(purpose, intervention, "choose", vectors, layers))
        if self.spec.control_questions and self.spec.settings.best_layer == "specific":
            factors = self.settle(Vectors({name + PURE: self.pure[name] for name in self.spec.factor_names}))
            for control, push in product(self.spec.control_questions, PUSHES):
                jobs.append(self._grid_job(f"control.{control.name}", push, "choose", factors, layers, control.name))
        return {job.name: job for job in jobs}

    def controls(self, layer: int) -> dict[str, SweepJob]:
        """Returns the sweeps at the best layer. A reversed scale stands in for an opposite question."""
        random = self._random_vectors(RANDOM_TO_TEST, [layer])
        jobs = [self._grid_job("null", intervention, "test", random, [layer]) for intervention in SCANNED]
        jobs += [self._grid_job("dose", push, "test", self._pure_vectors, [layer]) for push in PUSHES]
        if "opposite" not in self.spec.question_kinds.values():
            jobs += [self._grid_job("reversed", push, "test", self._pure_vectors, [layer]) for push in PUSHES]
        return {job.name: job for job in jobs}

    def rated_states(self, question: str) -> StatesJob:
        """Returns the job that reads both held-out sets under a rating question. A knockout goes to their mean."""
        prompts = [prompt for set_name in SETS for prompt in self._prompts(set_name, "test", question)]
        return StatesJob(f"{question}.rated", prompts, self.spec.settings.dose.positions)

    def specificity(self, question: str, layer: int, mean: Floats) -> dict[str, CasesJob]:
        """Returns the sweeps `test.<question>-<set>`. `mean` [hidden] is the mean of the layer's `rated_states`."""
        jobs = {}
        for set_name in SETS:
            name = f"test.{question}-{set_name}"
            interventions = [intervention for intervention in SIGN if set_of(intervention) == set_name]
            vectors = self._pure_and_matched_vectors
            jobs[name] = self._cases_job(name, interventions, question, vectors, layer, mean, logprobs=True)
        return jobs

    def null_to_mean(self, layer: int, mean: Floats) -> CasesJob:
        """Returns the sweep that knocks random directions out to their mean."""
        random = self._random_vectors(RANDOM_TO_TEST, [layer])
        question = self.spec.target.name
        return self._cases_job("null-mean_knockout", ["mean_knockout"], question, random, layer, mean, logprobs=False)

    def _grid_job(
        self,
        purpose: str,
        intervention: str,
        half: str | None,
        vectors: Vectors,
        layers: Sequence[int],
        question: str | None = None,
    ) -> SweepJob:
        scale = self.spec.rating.scale
        reverse = purpose == "reversed"
        values = scale[::-1] if reverse else scale  # which puts a reversed rating back on the study's own scale
        operation = self._operation(intervention)
        multiples = DOSES if purpose == "dose" else [1.0]
        return SweepJob(
            name=f"{purpose}-{intervention}",
            prompts=self._prompts(set_of(intervention), half, question, reverse),
            choices=[str(point) for point in scale],
            values=[float(point) for point in values],
            vectors=vectors,
            layers=layers,
            alphas=[operation.alpha * multiple for multiple in multiples],
            op=operation.op,
            scale=operation.scale,
            positions=self.spec.settings.dose.positions,
            logprobs=purpose == "dose" or (purpose == "scan" and self.spec.version > 1),
        )

    def _cases_job(
        self,
        name: str,
        interventions: Sequence[str],
        question: str,
        vectors: Vectors,
        layer: int,
        mean: Floats,
        logprobs: bool,
    ) -> CasesJob:
        """Returns a sweep of each vector under each of the `interventions`, which must all be tried on the same set."""
        [set_name] = {set_of(intervention) for intervention in interventions}
        cases = {}
        for intervention, vector in product(interventions, vectors):
            mean_projection = float(unit_rows(vectors[vector][layer]) @ mean)
            operation = self._operation(intervention, mean_projection)
            cases[f"{intervention} {vector}"] = Steer(
                vector,
                [layer],
                op=operation.op,
                alpha=operation.alpha,
                scale=operation.scale,
                positions=self.spec.settings.dose.positions,
            )
        return CasesJob(
            name=name,
            prompts=self._prompts(set_name, "test", question),
            choices=[str(point) for point in self.spec.rating.scale],
            values=[float(point) for point in self.spec.rating.scale],
            vectors=vectors,
            cases=cases,
            logprobs=logprobs,
            means_from=self.rated_states(question).hash,
        )

    def _operation(self, intervention: str, mean_projection: float = 0.0) -> _Operation:
        dose = self.spec.settings.dose
        operations = {
            "amplify": _Operation("add", dose.alpha, dose.scale),
            "suppress": _Operation("add", -dose.alpha, dose.scale),
            "knockout": _Operation("project_out", 1.0, "absolute"),
            "mean_knockout": _Operation("clamp", mean_projection, "absolute"),
        }
        return operations[intervention]

    def _prompts(self, set_name: str, half: str | None, question: str | None, reverse: bool = False) -> list[Prompt]:
        """Returns the rating prompts of a set's steered vignettes, from one half of the families or from both."""
        chosen = self.vignettes.filter("steered", set=set_name)
        if half:
            chosen = chosen.filter(half=half)
        return [rating_prompt(self.spec, id, text, question, reverse) for id, text in chosen["id", "text"].iter_rows()]

    @cached_property
    def _pure_vectors(self) -> Vectors:
        return self.settle(Vectors({name + PURE: directions for name, directions in self.pure.items()}))

    @cached_property
    def _pure_and_matched_vectors(self) -> Vectors:
        return self.settle(Vectors({**self._pure_vectors, **self.matched}))

    def _random_vectors(self, count: int, layers: Sequence[int]) -> Vectors:
        _, hidden = next(iter(self.pure.values())).shape
        drawn = random_directions(self.spec.settings.seed, count, len(layers), hidden)
        return self.settle(Vectors({f"random-{i}": dict(zip(layers, drawn[i], strict=True)) for i in range(count)}))


def random_directions(seed: int, count: int, layers: int, hidden: int) -> Floats:
    """Returns unit vectors [count, layers, hidden]."""
    # RandomState, since numpy keeps its stream for ever: a stored sweep must still match in years to come.
    random = np.random.RandomState([seed, count])
    return unit_rows(random.standard_normal((count, layers, hidden)))


def most_steered_scores(study: Study, layers: int) -> int:
    """Returns an upper bound on the steered scores of phase IV, which is known before the ratings are."""
    spec = study.spec
    families = len(study.families)
    if spec.settings.steered == "sample":
        steered_per_family = {"low": 1, "high": 1}
    else:
        truth = study.vignettes["truth"]
        steered_per_family = {
            "low": int((truth <= spec.rating.low_set.truth).sum()) // families,
            "high": int((truth >= spec.rating.high_set.truth).sum()) // families,
        }

    def scores(interventions: Sequence[str]) -> int:
        """Returns what one family takes, for one direction at one layer."""
        return sum(steered_per_family[set_of(intervention)] for intervention in interventions)

    terms = len(spec.terms)
    matched = len(spec.matched_placebos)
    controls = len(spec.control_questions)
    scanning = scores(SCANNED) * terms * layers
    choosing = scores(PUSHES) * (RANDOM_TO_CHOOSE + matched + controls * len(spec.factors)) * layers
    testing = scores(list(SIGN)) * (RANDOM_TO_TEST + (1 + controls) * (terms + matched))
    testing += scores(PUSHES) * terms * (len(DOSES) + 1)  # the doses, and the reversed scale
    choosing_families = families // 2
    return families * scanning + choosing_families * choosing + (families - choosing_families) * testing
