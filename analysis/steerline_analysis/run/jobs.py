"""The model work that a study needs, as plain data. The runner does it, and the analysis reads what it leaves."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import cycle

import polars as pl

from steerline_analysis.study.data import SIDES, Study, StudyRow, crossings, vignette_id
from steerline_analysis.study.file import RATINGS, VIGNETTES, Labels
from steerline_analysis.study.prompts import concept_prompt, rating_prompt
from steerline_data.prompt import Prompt
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors

STORY = ".story"
"""Ends the name of what is read on a story's own tokens."""
ASKED = ".asked"
"""Ends the name of what is read under a factor's own question."""
STORY_PAIRS = 40
"""How many of a concept's pairs give its direction on the story's own tokens."""
_SIDE_TAGS = {"positive": "pos", "negative": "neg"}
"""What follows a pair's id in the id of each side's prompt."""


@dataclass(frozen=True)
class _StudyJob:
    """One run of the model over prompts. Its fields' names enter the hash, so stored runs depend on them."""

    name: str
    prompts: Sequence[Prompt]

    @cached_property
    def hash(self) -> str:
        """The hash of everything that decides the result, and nothing else: a changed hash is what repeats work."""
        request = {field.name: getattr(self, field.name) for field in fields(self)}
        text = json.dumps(request, default=_hashed_form, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class ReadJob(_StudyJob):
    """Reads the last token's state at every layer, and the labels' scores from the same pass."""

    labels: Labels

    @property
    def folders(self) -> list[str]:
        return [f"activations/{self.name}", f"scores/{self.name}"]


@dataclass(frozen=True)
class StatesJob(_StudyJob):
    """Reads the mean state over some positions, at every layer."""

    positions: str

    @property
    def folders(self) -> list[str]:
        return [f"activations/{self.name}"]


@dataclass(frozen=True)
class RateJob(_StudyJob):
    """Scores the rating's digits, unsteered."""

    choices: Sequence[str]

    @property
    def folders(self) -> list[str]:
        return [f"scores/{self.name}"]


@dataclass(frozen=True)
class SweepJob(_StudyJob):
    """Sweeps a grid of vectors, layers and alphas."""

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
    def steers(self) -> int:
        return len(self.vectors) * len(self.layers) * len(self.alphas)

    @property
    def folders(self) -> list[str]:
        return [f"sweeps/{self.name}-{self.hash}"]


@dataclass(frozen=True)
class CasesJob(_StudyJob):
    """Sweeps named cases of one steer each."""

    choices: Sequence[str] | Labels
    """The rating's digits; or a concept's labels, whose spellings are settled by the model's tokenizer."""
    values: Sequence[float]
    vectors: Vectors
    cases: Mapping[str, Steer]
    logprobs: bool
    means_from: str
    """The hash of the job whose states give the steers their alphas. A clamp's varies by rounding, so is not hashed."""

    @property
    def steers(self) -> int:
        return len(self.cases)

    @property
    def folders(self) -> list[str]:
        return [f"sweeps/{self.name}-{self.hash}"]


@dataclass(frozen=True)
class LensJob(_StudyJob):
    """Reads the tokens that each vector promotes and demotes. It has no prompts, and leaves one file."""

    vectors: Vectors
    tokens: int

    @property
    def folders(self) -> list[str]:
        return []

    @property
    def file(self) -> str:
        return f"lens/{self.hash}.parquet"


StudyJob = ReadJob | StatesJob | RateJob | SweepJob | CasesJob | LensJob


def read_jobs(study: Study) -> dict[str, ReadJob]:
    """Returns a job for each concept, whose prompts are each pair's sides in turn, and one for the vignettes."""
    spec = study.spec
    jobs = {}
    for concept in spec.concepts:
        prompts = [concept_prompt(spec, concept, id, text) for id, text in _pair_texts(study.pairs[concept.name])]
        jobs[concept.name] = ReadJob(concept.name, prompts, concept.labels)
    prompts = [concept_prompt(spec, spec.target, id, text) for id, text in study.vignettes["id", "text"].iter_rows()]
    jobs[VIGNETTES] = ReadJob(VIGNETTES, prompts, spec.target.labels)
    return jobs


def rate_job(study: Study) -> RateJob:
    prompts = [rating_prompt(study.spec, id, text) for id, text in study.vignettes["id", "text"].iter_rows()]
    return RateJob(RATINGS, prompts, [str(point) for point in study.spec.rating.scale])


def readout_vignettes(study: Study) -> pl.DataFrame:
    """Returns the factors' crossings in every second family, with placebo levels that change by family alone."""
    ids = []
    for family, placebo_levels in zip(study.families[::2], cycle(crossings(study.spec.placebo_names))):
        for factor_levels in crossings(study.spec.factor_names):
            ids.append(vignette_id(family, factor_levels | placebo_levels))
    return study.vignettes.filter(pl.col("id").is_in(ids))


def readout_jobs(study: Study) -> dict[str, StatesJob]:
    """Returns the jobs that read a factor in two more places: under its own question, and on the story's tokens."""
    spec = study.spec
    vignettes = readout_vignettes(study)["id", "text"].rows()
    jobs = []
    for factor in spec.factors:
        prompts = [concept_prompt(spec, factor, id, text) for id, text in vignettes]
        jobs.append(StatesJob(factor.name + ASKED, prompts, "last"))
    for name in (spec.target.name, *spec.factor_names):
        jobs.append(story_job(study, name))
    jobs.append(StatesJob(VIGNETTES + STORY, [Prompt(text, id=id) for id, text in vignettes], "all"))
    return {job.name: job for job in jobs}


def story_job(study: Study, concept: str) -> StatesJob:
    """Returns the job that reads the mean over the tokens of each side of a concept's first pairs, with no question."""
    prompts = [Prompt(text, id=id) for id, text in _pair_texts(study.pairs[concept][:STORY_PAIRS])]
    return StatesJob(concept + STORY, prompts, "all")


def _pair_texts(pairs: Sequence[StudyRow]) -> list[tuple[str, str]]:
    """Returns the prompt's id and the text of each pair's positive side, and then of its negative side."""
    return [(f"{pair.id}:{_SIDE_TAGS[side]}", pair.cells[side]) for pair in pairs for side in SIDES]


def _hashed_form(value: Prompt | Labels | Vectors | Steer) -> object:
    """Returns what stands for a value in the JSON that is hashed."""
    if isinstance(value, Steer):
        alpha = None if value.op == "clamp" else value.alpha  # see CasesJob.means_from
        return [value.vector, value.layers, value.op, alpha, value.scale, value.positions]
    if isinstance(value, Prompt):
        content = [value.id, value.text, value.messages, value.prefill]
        return [*content, value.spans] if value.spans else content
    if isinstance(value, Vectors):
        return value.hash
    return [value.positive, value.negative]
