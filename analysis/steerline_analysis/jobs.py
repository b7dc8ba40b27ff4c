"""The model work that a study needs, as plain data. The runner does it, and the analysis reads what it leaves."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

from steerline_analysis.prompts import concept_prompt, rating_prompt
from steerline_analysis.study import Study
from steerline_analysis.study_file import RATINGS, VIGNETTES, Labels
from steerline_data.prompt import Prompt
from steerline_data.vectors import Vectors


@dataclass(frozen=True)
class _Job:
    name: str
    prompts: Sequence[Prompt]

    @cached_property
    def hash(self) -> str:
        """Of everything that decides the result, and nothing else: a changed hash is what repeats work."""
        request = {field.name: getattr(self, field.name) for field in fields(self)}
        return hashlib.sha256(json.dumps(request, default=_plain, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class ReadJob(_Job):
    """The last token's state at every layer, and the labels' scores from the same pass."""

    labels: Labels

    @property
    def folders(self) -> list[str]:
        return [f"activations/{self.name}", f"scores/{self.name}"]


@dataclass(frozen=True)
class RateJob(_Job):
    choices: Sequence[str]

    @property
    def folders(self) -> list[str]:
        return [f"scores/{self.name}"]


@dataclass(frozen=True)
class SweepJob(_Job):
    choices: Sequence[str]
    values: Sequence[float]
    vectors: Vectors
    layers: Sequence[int]
    alphas: Sequence[float]
    op: str
    scale: str
    positions: str
    logprobs: bool

    @property
    def folders(self) -> list[str]:
        return [f"sweeps/{self.name}-{self.hash}"]


Job = ReadJob | RateJob | SweepJob


def read_jobs(study: Study) -> dict[str, ReadJob]:
    """One for each concept, whose prompts go positive, negative, pair after pair; and one for the vignettes."""
    spec, jobs = study.spec, {}
    for concept in spec.concepts:
        prompts = [
            concept_prompt(spec, concept, f"{pair.id}:{side[:3]}", pair.cells[side])
            for pair in study.pairs[concept.name]
            for side in ("positive", "negative")
        ]
        jobs[concept.name] = ReadJob(concept.name, prompts, concept.labels)
    prompts = [concept_prompt(spec, spec.target, id, text) for id, text in study.vignettes["id", "text"].iter_rows()]
    return jobs | {VIGNETTES: ReadJob(VIGNETTES, prompts, spec.target.labels)}


def rate_job(study: Study) -> RateJob:
    prompts = [rating_prompt(study.spec, id, text) for id, text in study.vignettes["id", "text"].iter_rows()]
    return RateJob(RATINGS, prompts, [str(point) for point in study.spec.rating.scale])


def _plain(value: Prompt | Labels | Vectors) -> object:
    if isinstance(value, Prompt):
        return [value.id, value.text, value.messages, value.prefill]
    return value.hash if isinstance(value, Vectors) else [value.positive, value.negative]
