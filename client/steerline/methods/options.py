"""The keywords that several methods take, each declared once. Their defaults are those of the specs.

docs/python.md describes them.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict, TypeVar, cast

from steerline.runner.runner import VectorSets
from steerline.runner.task import OnProgress
from steerline_data.cases import NamedCases
from steerline_data.labels import Labels
from steerline_data.layers import GridLayerSpec, LayerSpec
from steerline_data.sae import Sae
from steerline_data.sites import HeadSpec
from steerline_data.specs import TemplateOptions
from steerline_data.steer import Steer

Keywords = TypeVar("Keywords", bound=Mapping[str, object])


class TextOptions(TypedDict, total=False):
    """How a prompt becomes tokens. Every spec has these fields."""

    template_options: TemplateOptions
    bos: bool


class JobOptions(TextOptions, total=False):
    """The keywords of every method that runs a list of prompts into a table."""

    labels: Labels | None  # columns to carry into the output, with a value for each prompt
    progress: OnProgress | None  # is told how many prompts are finished, and how many there are
    skip_too_long: bool


class GridOptions(TypedDict, total=False):
    """The fields of `Cases`: a grid, and the steers that every case has.

    A grid is of the vectors x `layers` x `alphas`, or of an `sae`'s `features` x `alphas`.
    """

    alphas: Sequence[float]
    layers: GridLayerSpec
    op: str
    scale: str
    positions: str
    site: str
    heads: HeadSpec
    sae: Sae | str | None
    features: Sequence[int]
    background: Sequence[Steer]


class CaseOptions(GridOptions, total=False):
    """Either `cases`, or a grid."""

    cases: NamedCases | None


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling`, less `logprobs`, for which a table of texts has no column."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    stop: str | Sequence[str]
    ignore_eos: bool
    n: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float


class StateOptions(TextOptions, total=False):
    """The fields of `CaptureSpec`, less its choices: which states to read, as what, and under which steers."""

    layers: LayerSpec
    positions: str | None
    pool: str | None
    window: int | None
    site: str
    heads: HeadSpec
    project: Sequence[str]
    lens: int | None
    encode: Sae | str | None
    steers: Sequence[Steer]


class CaptureOptions(StateOptions, JobOptions, total=False):
    vectors: VectorSets


class SteeredOptions(JobOptions, total=False):
    steers: Sequence[Steer]
    vectors: VectorSets


class ScoreOptions(SteeredOptions, total=False):
    values: Sequence[float]


class SweepOptions(CaseOptions, JobOptions, total=False):
    values: Sequence[float]
    logprobs: bool


class LossOptions(CaseOptions, JobOptions):
    pass


class GenerateOptions(SamplingOptions, TextOptions):
    pass


class CompleteOptions(SamplingOptions, CaseOptions, JobOptions):
    pass


def check_keywords(method: str, given: Mapping[str, object], declared: type[Keywords]) -> None:
    """Refuses a keyword that the method does not declare, in Python's own words. `Unpack` alone checks nothing."""
    for name in given:
        if name not in declared.__annotations__:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")


def only(declared: type[Keywords], given: Mapping[str, object]) -> Keywords:
    """Returns those of the given keywords that one of the classes above declares."""
    return cast(Keywords, {name: value for name, value in given.items() if name in declared.__annotations__})
