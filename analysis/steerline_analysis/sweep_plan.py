"""The sweeps of phase IV: a scan of every layer, then the controls at the chosen one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from steerline_analysis.directions import unit_rows
from steerline_analysis.inference import Floats
from steerline_analysis.jobs import SweepJob
from steerline_analysis.prompts import rating_prompt
from steerline_analysis.steering import INTERVENTIONS, PURE, PUSHES, SIGN
from steerline_analysis.study import Study
from steerline_analysis.study_file import StudyFile
from steerline_data.vectors import Vectors

RANDOM_TO_CHOOSE = 3
RANDOM_TO_TEST = 39
"""The fewest among which beating all is a two-sided 5% test."""
DOSES = (0.25, 0.5, 1.0, 2.0)
"""Multiples of the study's alpha."""


@dataclass(frozen=True)
class SweepPlan:
    spec: StudyFile
    vignettes: pl.DataFrame
    """With their `set` and `half`."""
    pure: Mapping[str, Floats]
    settle: Callable[[Vectors], Vectors]
    """Swaps a vector set for a stored one that differs by rounding alone."""

    def scan(self) -> dict[str, SweepJob]:
        """Every purified direction at every sound layer; and random ones, on the families that choose the layer."""
        layers = np.flatnonzero(np.all([rows.any(axis=1) for rows in self.pure.values()], axis=0)).tolist()
        pure, random = self._pure(), self._random(RANDOM_TO_CHOOSE, layers)
        choosing = self.vignettes.filter(pl.col("half") == "choose")
        jobs = [self._job("scan", kind, self.vignettes, pure, layers) for kind in INTERVENTIONS]
        jobs += [self._job("random", kind, choosing, random, layers) for kind in PUSHES]
        return {job.name: job for job in jobs}

    def controls(self, layer: int) -> dict[str, SweepJob]:
        """On the held-out families: random directions, other doses, and the rating scale reversed."""
        pure, random = self._pure(), self._random(RANDOM_TO_TEST, [layer])
        testing = self.vignettes.filter(pl.col("half") == "test")
        jobs = [self._job("null", kind, testing, random, [layer]) for kind in INTERVENTIONS]
        jobs += [self._job(stage, kind, testing, pure, [layer]) for stage in ("dose", "reversed") for kind in PUSHES]
        return {job.name: job for job in jobs}

    def _job(self, stage: str, kind: str, among: pl.DataFrame, vectors: Vectors, layers: Sequence[int]) -> SweepJob:
        dose, scale, reverse = self.spec.settings.dose, self.spec.rating.scale, stage == "reversed"
        members = among.filter(pl.col("set") == ("low" if kind == "amplify" else "high"))
        knockout = kind == "knockout"
        return SweepJob(
            name=f"{stage}-{kind}",
            prompts=[rating_prompt(self.spec, id, text, reverse) for id, text in members["id", "text"].iter_rows()],
            choices=[str(point) for point in scale],
            # Reversed values put a reversed rating back on the study's own scale.
            values=[float(point) for point in (scale[::-1] if reverse else scale)],
            vectors=vectors,
            layers=layers,
            alphas=[1.0] if knockout else [SIGN[kind] * dose.alpha * k for k in (DOSES if stage == "dose" else [1])],
            op="project_out" if knockout else "add",
            scale="absolute" if knockout else dose.scale,
            positions=dose.positions,
            logprobs=stage == "dose",
        )

    def _pure(self) -> Vectors:
        return self.settle(Vectors({name + PURE: rows for name, rows in self.pure.items()}))

    def _random(self, count: int, layers: Sequence[int]) -> Vectors:
        hidden = next(iter(self.pure.values())).shape[1]
        # RandomState, since numpy keeps its stream for ever: a stored sweep must still match in years to come.
        drawn = np.random.RandomState([self.spec.settings.seed, count]).standard_normal((count, len(layers), hidden))
        rows = unit_rows(drawn)
        return self.settle(Vectors({f"random-{i}": dict(zip(layers, rows[i], strict=True)) for i in range(count)}))


def most_steered_scores(study: Study, layers: int) -> int:
    """An upper bound, known before the ratings are: every vignette that its truth admits to a set."""
    truth, rating, terms = study.vignettes["truth"], study.spec.rating, len(study.spec.terms)
    high = int((truth >= rating.high_set.truth).sum())
    pushed = int((truth <= rating.low_set.truth).sum()) + high
    controls = pushed * (layers * RANDOM_TO_CHOOSE + terms * (len(DOSES) + 1)) + (pushed + high) * RANDOM_TO_TEST
    return (pushed + high) * terms * layers + controls * (len(study.families) + 1) // (2 * len(study.families))
