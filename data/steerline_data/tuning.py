"""What `tune` asks for, less its trait and its judge."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field

from steerline_data.field_types import WholeNumber
from steerline_data.specs import Spec
from steerline_data.validation import list_of, record, refusal, such_that

METHODS = ("means", "train")
DEFAULT_MAX_TOKENS = 40

_Methods = Annotated[
    Sequence[str],
    list_of(str, "names"),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    such_that(lambda methods: methods and set(methods) <= set(METHODS)),
    refusal("methods must be one or both of means and train, not {given!r:.60}"),
]
_Seed = Annotated[
    WholeNumber, Field(ge=0, lt=2**62), refusal("seed must be a whole number from 0 to 2**62 - 1, not {given!r:.40}")
]
_Tokens = Annotated[WholeNumber, Field(ge=1), refusal("max_tokens must be a whole number from 1 up, not {given!r:.40}")]


@record(kw_only=True)
class TuneSpec(Spec):
    methods: _Methods | None = None
    seed: _Seed = 0
    max_tokens: _Tokens = DEFAULT_MAX_TOKENS  # of each reply
