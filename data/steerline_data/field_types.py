"""The types of the fields that steers, prompts, cases and specs share. validation.py says how to read them."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, PlainValidator

from steerline_data.layers import INDEX_LIMIT, LayerSpec, parse_layers
from steerline_data.positions import check_positions
from steerline_data.sae import Sae
from steerline_data.sites import COMPONENTS, HeadSpec, parse_heads
from steerline_data.validation import list_of, one_of, refusal, such_that

_FLOAT32_MAX = 3.4e38


def _as_python_int(given: object) -> object:
    """Converts NumPy's integers. Anything else, a bool included, is left for the check of its type."""
    if not isinstance(given, int) and isinstance(given, Integral):
        return int(given)
    return given


def checked_float(given: object) -> float:
    """Converts a real number in float32's range. pydantic's own float would also take NumPy's bools and arrays."""
    if isinstance(given, bool) or not isinstance(given, (float, int, Real)):
        raise ValueError("it is not a number")
    if given < -_FLOAT32_MAX or not given <= _FLOAT32_MAX:  # NaN fails the second test
        raise ValueError("it does not fit float32")
    return float(given)


def not_a_float32(name: str) -> str:
    """Returns the message for a number, called `name`, that is no `Float32`."""
    return name + " must be a finite number that fits float32, not {given!r:.40}"


# These have no refusal, since what to say depends on the field.
WholeNumber = Annotated[int, BeforeValidator(_as_python_int)]
Index = Annotated[int, Field(ge=0, lt=INDEX_LIMIT), BeforeValidator(_as_python_int)]
Name = Annotated[str, Field(min_length=1)]
Float32 = Annotated[float, PlainValidator(checked_float)]

Flag = Annotated[bool, PlainValidator(bool)]  # takes any value by its truth
Number = Annotated[Float32, refusal(not_a_float32("{field}"))]
NOT_A_LAYER = "a layer is a whole number counted from 0, not {given!r}"
NOT_A_FEATURE = "feature must be a whole number counted from 0, not {given!r:.40}"
NOT_A_VECTOR = "vector must be a vector's name, not {given!r:.40}"

LayerList = Annotated[LayerSpec, PlainValidator(parse_layers)]  # becomes "all", or a tuple
HeadList = Annotated[HeadSpec, PlainValidator(parse_heads)]  # becomes a tuple
SiteName = Annotated[str, one_of(COMPONENTS)]
PositionsText = Annotated[str, PlainValidator(check_positions)]
SaeOrName = Annotated[Sae | Name, refusal("{field} must be an SAE or its name, not {given!r:.40}")]
FeatureIndex = Annotated[Index, refusal(NOT_A_FEATURE)]

ChoiceTexts = Annotated[Sequence[str], list_of(str, "strings")]
ChoiceValues = Annotated[
    Sequence[float],
    list_of(Annotated[InstanceOf[Real], AfterValidator(float)], "numbers", name="values"),
    such_that(lambda values: all(map(math.isfinite, values))),
    refusal("values must be finite, not {given!r:.200}"),
]
