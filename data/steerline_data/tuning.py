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
    portable: Annotated[bool, refusal("portable must be true or false, not {given!r:.40}")] = False

    @property
    def positions(self) -> str:
        """Returns where the search's steers act. A control vector and a baked checkpoint act at every position."""
        return "all" if self.portable else "reply"

    @property
    def lowest_layer(self) -> int:
        """Returns the lowest layer that may be steered. A control vector cannot hold layer 0."""
        return 1 if self.portable else 0
