"""The study file: what its YAML may say, and reading and writing it."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic
import yaml
from pydantic import AfterValidator, Field, StringConstraints
from pydantic_core import ErrorDetails

from steerline_data.errors import SteerlineError, check_format
from steerline_data.positions import parse_positions
from steerline_data.readers.formats.yaml_files import read_yaml

FORMAT = 2
VERSION_1_SETTINGS = {"sets": "median", "steered": "all", "knockout": "zero"}
"""The defaults of a file of version 1, where they differ from today's."""
# These name folders of a run that stand beside the concepts' own.
VIGNETTES = "vignettes"
RATINGS = "ratings"
MOST_TERMS = 12
"""The most factors and placebos, counted together. Each one doubles the vignettes."""


def _valid_positions(text: str) -> str:
    try:
        parse_positions(text)
    except SteerlineError as error:
        raise ValueError(str(error)) from None
    return text


Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_-]*$", max_length=40)]
"""A name is also a folder's, a vector's and a column's name."""
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Level = Annotated[int, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
PairFilter = Literal["ranked", "strict", "none"]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Labels(_Section):
    positive: Text
    negative: Text

    @property
    def words(self) -> tuple[str, str]:
        return self.positive.casefold(), self.negative.casefold()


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
        """Returns the value of the first rule that fits the levels, or None if none does."""
        for rule in self.truth:
            if all(levels.get(name) == level for name, level in rule.when.items()):
                return rule.value
        return None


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
        if any(higher != lower + 1 for lower, higher in pairwise(self.scale)):
            raise ValueError("scale must rise in steps of one, as [1, 2, 3, 4, 5] does")
        if self.low_set.truth >= self.high_set.truth:
            raise ValueError("low_set.truth must be below high_set.truth")
        return self


class ControlQuestion(_Section):
    """A question with the rating's scale and wording, about another attribute."""

    name: Name
    kind: Literal["unrelated", "opposite"]
    question: Text
    answer: str = ""


class Theory(_Section):
    trigger: Name
    amplifier: Name


class Dose(_Section):
    scale: Literal["relative", "absolute"] = "relative"
    alpha: Positive = 0.15
    positions: Annotated[str, AfterValidator(_valid_positions)] = "last"

    @property
    def changed_since_format_1(self) -> bool:
        """Whether this dose, in a run of format 1, steered position 0 too."""
        return self.scale == "relative" and self.positions in ("all", "prompt")


class StudySettings(_Section):
    filter: PairFilter = "ranked"
    sets: Literal["truth", "median", "fixed"] = "truth"
    steered: Literal["sample", "all"] = "sample"
    dose: Dose = Dose()
    best_layer: Literal["specific", "largest"] = "specific"
    knockout: Literal["mean", "zero"] = "mean"
    folds: Annotated[int, Field(ge=2)] = 5
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


class Bounds(_Section):
    """The numbers behind the claims' adjectives."""

    accuracy: Share = 0.9
    transfer_loss: Share = 0.1
    manipulation_r: Share = 0.3
    factor_beta: Positive = 0.2
    placebo_beta: Positive = 0.1
    r2: Share = 0.7
    r_truth: Share = 0.5
    placebo_shift: Positive = 0.5
    least_effect: Annotated[float, Field(ge=0)] = 0.05
    """The least change of an answer that counts: a push's in phase IV, and a sentence's in the interchange."""
    share: Share = 0.2
    """The least share of a sentence's effect that a direction must have."""
    share_gap: Share = 0.1
    """The least difference of two shares that counts: a lead over another factor, or a control question's excess."""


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
    matched_placebos: list[Concept] = []
    vignettes: Vignettes
    rating: Rating
    control_questions: list[ControlQuestion] = []
    theory: Theory | None = None
    giveaways: list[Text] = []
    settings: StudySettings = StudySettings()
    bounds: Bounds = Bounds()
    published_alphas: dict[Text, Positive] = {}
    quick: Quick = Quick()

    @property
    def concepts(self) -> list[Concept]:
        """Everything that has pairs."""
        return [self.target, *self.factors, *self.placebos, *self.matched_placebos]

    @property
    def factor_names(self) -> list[str]:
        return [factor.name for factor in self.factors]

    @property
    def placebo_names(self) -> list[str]:
        return [placebo.name for placebo in self.placebos]

    @property
    def matched_names(self) -> list[str]:
        return [placebo.name for placebo in self.matched_placebos]

    @property
    def factor_labels(self) -> list[tuple[str, str]]:
        """The distinct pairs of label words that the factors have."""
        return list(dict.fromkeys(factor.labels.words for factor in self.factors))

    @property
    def question_kinds(self) -> dict[str, str]:
        """The kind of each rating question, by its name. The target's own comes first."""
        return {self.target.name: "target"} | {control.name: control.kind for control in self.control_questions}

    @property
    def terms(self) -> list[str]:
        """The factors and placebos: what is crossed, purified, weighed and steered."""
        return self.factor_names + self.placebo_names

    def factor(self, name: str) -> Concept:
        return self.factors[self.factor_names.index(name)]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _defaults_of_version_1(cls, given: object) -> object:
        if not isinstance(given, dict) or str(given.get("version")) != "1":
            return given
        settings = given.get("settings", {})
        if not isinstance(settings, dict):  # validation goes on to name that fault
            return given
        return given | {"settings": VERSION_1_SETTINGS | settings}

    @pydantic.model_validator(mode="after")
    def _controls_fit(self) -> Self:
        if self.version == 1 and (self.control_questions or self.matched_placebos or self.settings.knockout == "mean"):
            raise ValueError("control_questions, matched_placebos and `knockout: mean` need `version: 2`")
        names = [self.target.name, *(control.name for control in self.control_questions)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two rating questions are named {repeated[0]!r}; the target's has the target's name")
        for placebo in self.matched_placebos:
            if placebo.labels.words not in self.factor_labels:
                raise ValueError(
                    f"the matched placebo {placebo.name!r} must have a factor's own labels, in the same order: "
                    + " or ".join("/".join(words) for words in self.factor_labels)
                )
        return self

    @pydantic.model_validator(mode="after")
    def _concepts_fit(self) -> Self:
        if len(self.terms) > MOST_TERMS:
            raise ValueError(
                f"{len(self.terms)} factors and placebos would make 2^{len(self.terms)} vignettes of each family; "
                f"a study has at most {MOST_TERMS}, so split it into several"
            )
        names = [concept.name for concept in self.concepts]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two concepts are named {name!r}")
            if name in (VIGNETTES, RATINGS):
                raise ValueError(f"a concept cannot be named {name!r}")
        return self

    @pydantic.model_validator(mode="after")
    def _slots_fit(self) -> Self:
        for name in self.terms:
            if self.vignettes.slots.count(name) != 1:
                raise ValueError(f"vignettes.slots must name {name!r} once")
        if "family" in set(self.vignettes.slots) - set(self.terms):
            raise ValueError("a slot cannot be named 'family', which is the column of the families' names")
        return self

    @pydantic.model_validator(mode="after")
    def _named_factors_exist(self) -> Self:
        used = [("vignettes.truth", name) for rule in self.vignettes.truth for name in rule.when]
        if self.theory:
            used += [("theory", self.theory.trigger), ("theory", self.theory.amplifier)]
            if self.theory.trigger == self.theory.amplifier:
                raise ValueError("theory needs two different factors")
        for field, name in used:
            if name not in self.factor_names:
                raise ValueError(f"{field} names {name!r}, which is not a factor ({', '.join(self.factor_names)})")
        return self


def read_study_file(path: Path) -> StudyFile:
    given = read_yaml(path)
    if not isinstance(given, dict) or "version" not in given:
        raise SteerlineError(f"{path} is not a study file: it has no `version: {FORMAT}`. `study new` writes one.")
    check_format(given["version"], FORMAT, path)
    try:
        return StudyFile.model_validate(given)
    except pydantic.ValidationError as error:
        faults = [_fault_line(path, fault) for fault in error.errors()]
        raise SteerlineError("\n".join(faults)) from None


def to_yaml(spec: StudyFile) -> str:
    """Returns the file's text. Fields that earlier runs lack are left out at their defaults, so those runs match."""
    fields = spec.model_dump(exclude_none=True)
    for bound in ("least_effect", "share", "share_gap"):
        if bound not in spec.bounds.model_fields_set:
            del fields["bounds"][bound]
    if spec.version == 1:
        del fields["matched_placebos"]
        del fields["control_questions"]
        del fields["settings"]["knockout"]
        if spec.settings.steered == VERSION_1_SETTINGS["steered"]:
            del fields["settings"]["steered"]
        if spec.bounds.manipulation_r == Bounds().manipulation_r:
            del fields["bounds"]["manipulation_r"]
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=120)


def _fault_line(path: Path, fault: ErrorDetails) -> str:
    """Returns `<file>: <field>: <reason>`. A fault of the file as a whole has no field."""
    field = ".".join(str(step) for step in fault["loc"])
    reason = fault["msg"].removeprefix("Value error, ").replace("Extra inputs are not permitted", "unknown field")
    return f"{path}: {field}: {reason}" if field else f"{path}: {reason}"
