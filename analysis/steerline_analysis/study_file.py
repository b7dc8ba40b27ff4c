"""The study file: what its YAML may say, and reading and writing it."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml
from pydantic import AfterValidator, Field, StringConstraints

from steerline_analysis.directions import PairFilter
from steerline_data.errors import SteerlineError, check_format
from steerline_data.positions import parse_positions
from steerline_data.text_files import read_text

FORMAT = 1
VIGNETTES, RATINGS = "vignettes", "ratings"
"""Folders of a run that stand beside the concepts' own."""


def _valid_positions(text: str) -> str:
    try:
        parse_positions(text)
    except SteerlineError as error:
        raise ValueError(str(error)) from None
    return text


Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_-]*$", max_length=40)]
"""Also a folder's, a vector's and a column's name."""
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Level = Annotated[int, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Labels(_Section):
    positive: Text
    negative: Text


class Concept(_Section):
    name: Name
    question: Text
    answer: str = ""
    labels: Labels
    pairs: Text


class TruthRule(_Section):
    when: dict[Name, Level] = {}
    value: float


class Vignettes(_Section):
    families: Text
    slots: list[Name]
    truth: list[TruthRule]

    def truth_of(self, levels: Mapping[str, int]) -> float | None:
        """The value of the first rule that fits."""
        fitting = (rule for rule in self.truth if all(levels.get(k) == level for k, level in rule.when.items()))
        return next((rule.value for rule in fitting), None)


class Thresholds(_Section):
    truth: float
    rating: float


class Rating(_Section):
    question: Text
    answer: str = ""
    scale: Annotated[list[Annotated[int, Field(ge=0, le=9)]], Field(min_length=2)]
    low_set: Thresholds
    high_set: Thresholds

    @pydantic.model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.scale != list(range(self.scale[0], self.scale[0] + len(self.scale))):
            raise ValueError("scale must rise in steps of one, as [1, 2, 3, 4, 5] does")
        if self.low_set.truth >= self.high_set.truth:
            raise ValueError("low_set.truth must be below high_set.truth")
        return self


class Theory(_Section):
    trigger: Name
    amplifier: Name


class Dose(_Section):
    scale: Literal["relative", "absolute"] = "relative"
    alpha: Positive = 0.15
    positions: Annotated[str, AfterValidator(_valid_positions)] = "last"


class Settings(_Section):
    filter: PairFilter = "ranked"
    sets: Literal["median", "fixed"] = "median"
    dose: Dose = Dose()
    best_layer: Literal["specific", "largest"] = "specific"
    folds: Annotated[int, Field(ge=2)] = 5
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


class Bounds(_Section):
    """The numbers behind the claims' adjectives."""

    accuracy: Share = 0.9
    transfer_loss: Share = 0.1
    factor_beta: Positive = 0.2
    placebo_beta: Positive = 0.1
    r2: Share = 0.7
    r_truth: Share = 0.5
    placebo_shift: Positive = 0.5


class Quick(_Section):
    pairs: Annotated[int, Field(ge=2)] = 40
    families: Annotated[int, Field(ge=4)] = 12


class StudyFile(_Section):
    version: int
    title: Text
    format: Literal["chat", "raw"]
    target: Concept
    factors: Annotated[list[Concept], Field(min_length=1)]
    placebos: list[Concept] = []
    vignettes: Vignettes
    rating: Rating
    theory: Theory | None = None
    giveaways: list[Text] = []
    settings: Settings = Settings()
    bounds: Bounds = Bounds()
    published_alphas: dict[Text, Positive] = {}
    quick: Quick = Quick()

    @property
    def concepts(self) -> list[Concept]:
        return [self.target, *self.factors, *self.placebos]

    @property
    def factor_names(self) -> list[str]:
        return [factor.name for factor in self.factors]

    @property
    def placebo_names(self) -> list[str]:
        return [placebo.name for placebo in self.placebos]

    @property
    def terms(self) -> list[str]:
        """The factors and placebos: what is crossed, purified, weighed and steered."""
        return self.factor_names + self.placebo_names

    @pydantic.model_validator(mode="after")
    def _names_agree(self) -> Self:
        names = [concept.name for concept in self.concepts]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two concepts are named {name!r}")
            if name in (VIGNETTES, RATINGS):
                raise ValueError(f"a concept cannot be named {name!r}")
        for name in self.terms:
            if self.vignettes.slots.count(name) != 1:
                raise ValueError(f"vignettes.slots must name {name!r} once")
        if "family" in set(self.vignettes.slots) - set(self.terms):
            raise ValueError("a slot cannot be named 'family', which is the column of the families' names")
        used = [("vignettes.truth", name) for rule in self.vignettes.truth for name in rule.when]
        if self.theory:
            used += [("theory", self.theory.trigger), ("theory", self.theory.amplifier)]
            if self.theory.trigger == self.theory.amplifier:
                raise ValueError("theory needs two different factors")
        for field, name in used:
            if name not in self.factor_names:
                raise ValueError(f"{field} names {name!r}, which is not a factor ({', '.join(self.factor_names)})")
        return self


class _Loader(yaml.BaseLoader):
    """Leaves every value a string for the schema to convert, so that the labels Yes and No do not become booleans."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_study_file(path: Path) -> StudyFile:
    try:
        given = yaml.load(read_text(path), _Loader)
    except yaml.YAMLError as error:
        raise SteerlineError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(given, dict) or "version" not in given:
        raise SteerlineError(f"{path} is not a study file: it has no `version: {FORMAT}`. `study new` writes one.")
    check_format(given["version"], FORMAT, path)
    try:
        return StudyFile.model_validate(given)
    except pydantic.ValidationError as error:
        faults = (
            ": ".join(filter(None, [str(path), ".".join(map(str, fault["loc"])), _reason(fault["msg"])]))
            for fault in error.errors()
        )
        raise SteerlineError("\n".join(faults)) from None


def to_yaml(spec: StudyFile) -> str:
    return yaml.safe_dump(spec.model_dump(exclude_none=True), sort_keys=False, allow_unicode=True, width=120)


def _reason(message: str) -> str:
    return message.removeprefix("Value error, ").replace("Extra inputs are not permitted", "unknown field")
