"""How a generation samples, and what watches it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, GetPydanticSchema, PlainValidator, Strict, model_validator

from steerline_data.errors import SteerlineError
from steerline_data.field_types import (
    NOT_A_FEATURE,
    NOT_A_LAYER,
    NOT_A_VECTOR,
    FeatureIndex,
    HeadList,
    Index,
    Name,
    Number,
    SaeOrName,
    SiteName,
    WholeNumber,
    checked_float,
    not_a_float32,
)
from steerline_data.sae import feature_name, name_of
from steerline_data.sites import DEFAULT_SITE, check_heads, described_site
from steerline_data.validation import checked_as, list_of, record, refusal, such_that

MAX_LOGPROBS = 20
_INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1
_LEAST_TEMPERATURE = 0.01  # vLLM would silently raise a smaller one to this
# A manifest has these only where they differ from their defaults, which is how a folder of format 2 has them.
_DESCRIBED_IF_SET = ("n", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_MONITOR_SHAPE = (
    'a monitor is the JSON {"vector": NAME, "layer": N} or {"sae": NAME, "feature": N}, '
    'and optionally "above" or "below"'
)


@record()
class Monitor:
    """Reads each token's projection on a `vector` at a `layer`, or the activation of a `feature` of an `sae`.

    With `above` or `below`, a reading past it stops the generation.
    """

    vector: Annotated[Name, refusal(NOT_A_VECTOR)] | None = None
    layer: Annotated[Index, refusal(NOT_A_LAYER)] | None = None
    _: KW_ONLY
    above: Number | None = None
    below: Number | None = None
    site: SiteName = DEFAULT_SITE
    heads: HeadList = ()
    sae: SaeOrName | None = None
    feature: FeatureIndex | None = None

    @model_validator(mode="after")
    def _check_fields_together(self) -> Self:
        if self.sae is None and self.feature is None:
            self._check_along_a_vector()
        else:
            self._check_of_a_feature()
        return self

    def _check_along_a_vector(self) -> None:
        if self.vector is None:
            raise SteerlineError(NOT_A_VECTOR.format(given=None))
        if self.layer is None:
            raise SteerlineError(NOT_A_LAYER.format(given=None))
        check_heads(self.heads, self.site)

    def _check_of_a_feature(self) -> None:
        if self.sae is None:
            raise SteerlineError("a feature needs its sae, which is an SAE or its name")
        if self.feature is None:
            raise SteerlineError(NOT_A_FEATURE.format(given=None))
        if (self.vector, self.layer, self.site, self.heads) != (None, None, DEFAULT_SITE, ()):
            raise SteerlineError("an SAE has its own site and layer; leave vector, layer, site and heads out")

    @property
    def encoder(self) -> str | None:
        """Names the SAE whose encoder the monitor runs, if any."""
        return name_of(self.sae)

    @property
    def name(self) -> str:
        """Says what it reads, as in "jealousy" or, for a feature, "mine/12"."""
        if self.encoder and self.feature is not None:
            return feature_name(self.encoder, self.feature)
        return str(self.vector)

    @property
    def label(self) -> str:
        """Says what it reads and, for a vector, where: "jealousy at layer 12"."""
        return self.name if self.sae else f"{self.name} at layer {self.layer}"

    @property
    def can_trip(self) -> bool:
        return self.above is not None or self.below is not None

    def describe(self) -> dict[str, object]:
        """Returns the proto's fields."""
        thresholds = {"above": self.above, "below": self.below}
        if self.encoder:
            return {"sae": self.encoder, "feature": self.feature, **thresholds}
        return {"vector": self.vector, "layer": self.layer, **thresholds, **described_site(self.site, self.heads)}

    def trips(self, reading: float) -> bool:
        too_high = self.above is not None and reading > self.above
        too_low = self.below is not None and reading < self.below
        return too_high or too_low

    @classmethod
    def from_json(cls, text: str) -> "Monitor":
        try:
            given = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SteerlineError(f"{_MONITOR_SHAPE} ({error})") from None
        return monitor_from_fields(given)


def monitor_from_fields(given: object) -> Monitor:
    """Makes a monitor from a JSON object."""
    if not isinstance(given, dict) or not given.keys() & {"vector", "sae"}:
        raise SteerlineError(f"{_MONITOR_SHAPE}; not {given!r:.60}")
    names = [monitor_field.name for monitor_field in fields(Monitor)]
    if unknown := [name for name in given if name not in names]:
        raise SteerlineError(f"a monitor has no field {unknown[0]!r:.40}; its fields are {', '.join(names)}")
    return Monitor(**given)


def _as_python_number(given: object) -> float:
    """Keeps a whole number whole, since a manifest records `0` and `0.0` as they were written."""
    number = checked_float(given)
    return int(given) if isinstance(given, Integral) else number


_Setting = Annotated[float, PlainValidator(_as_python_number), refusal(not_a_float32("{field}"))]
_Temperature = Annotated[
    _Setting,
    such_that(lambda temperature: temperature == 0 or temperature >= _LEAST_TEMPERATURE),
    refusal(f"temperature must be 0, for greedy, or at least {_LEAST_TEMPERATURE}; not {{given}}"),
]
_TopP = Annotated[
    _Setting, such_that(lambda top_p: 0 < top_p <= 1), refusal("top_p must be over 0 and at most 1, not {given}")
]
_StopStrings = Annotated[
    str | Sequence[str],
    list_of(str, "strings"),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    such_that(lambda strings: "" not in strings),
    refusal("stop cannot hold an empty string"),
]


def _whole_from(least: int, most: int) -> GetPydanticSchema:
    outside = refusal(f"{{field}} must be a whole number from {least} to {most}, not {{given!r}}")
    return checked_as(Annotated[WholeNumber, Field(ge=least, le=most), outside])


def _number_from(least: float, most: float) -> GetPydanticSchema:
    outside = refusal(f"{{field}} must be from {least} to {most}, not {{given}}")
    return checked_as(Annotated[_Setting, Field(ge=least, le=most), outside])


@record()
class Sampling:
    """How a generation chooses its tokens, and when it ends. The names and the defaults are vLLM's."""

    max_tokens: Annotated[int, _whole_from(1, _INT32_MAX)] = 16
    temperature: _Temperature = 1.0
    top_p: _TopP = 1.0
    top_k: Annotated[int, _whole_from(-1, _INT32_MAX)] = 0
    seed: Annotated[int, _whole_from(0, _INT64_MAX)] | None = None
    stop: _StopStrings = ()
    logprobs: Annotated[int, _whole_from(0, MAX_LOGPROBS)] | None = None
    ignore_eos: Annotated[bool, Strict(False), refusal("ignore_eos must be True or False, not {given!r:.40}")] = False
    _: KW_ONLY
    n: Annotated[int, _whole_from(1, _INT32_MAX)] = 1
    min_p: Annotated[float, _number_from(0, 1)] = 0.0
    repetition_penalty: Annotated[float, _number_from(0.01, 100)] = 1.0
    presence_penalty: Annotated[float, _number_from(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, _number_from(-2, 2)] = 0.0

    def describe(self) -> dict[str, object]:
        """Returns the proto's fields, as a manifest records them."""
        described = {}
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.name not in _DESCRIBED_IF_SET or value != setting.default:
                described[setting.name] = value
        return described

    def seed_of(self, unit: Literal["row", "sample"], number: int) -> int | None:
        """Returns the seed of one of a job's rows, or of one of a prompt's `n` samples.

        The first has the seed itself. The others' are hashed from it, so that no two seeds share a stream.
        """
        if self.seed is None or number == 0:
            return self.seed
        digest = hashlib.sha256(f"{self.seed} {unit} {number}".encode()).digest()
        return int.from_bytes(digest[:8], "big") % 2**63


@dataclass(frozen=True, slots=True)
class Token:
    """One step of a generation. Its readings and steers are those of the position that produced the token."""

    token_id: int | None = None  # None when a monitor withheld the token
    text: str = ""  # whole characters; it lags the ids inside a character, or what may become a stop string
    readings: list[float] = field(default_factory=list)  # one for each monitor
    steers: list[int] = field(default_factory=list)  # the indices of the steers that acted
    logprob: float | None = None
    top_logprobs: dict[int, float] = field(default_factory=dict)
    finish_reason: str | None = None  # on the last: "stop", "length" or "monitor"
    monitor: int | None = None  # the index of the monitor that tripped
    sample: int = 0  # which of the prompt's `n` samples it belongs to

    def _repr_html_(self) -> str:
        from steerline_data.overviews.of_tokens import tokens_html

        return tokens_html([self])
