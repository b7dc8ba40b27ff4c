"""What `train` asks for, less its examples."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from steerline_data.errors import SteerlineError
from steerline_data.field_types import Float32, LayerList, PositionsText, WholeNumber
from steerline_data.layers import INDEX_LIMIT, model_layers
from steerline_data.positions import parse_positions
from steerline_data.specs import Spec
from steerline_data.validation import record, refusal, such_that

DEFAULT_POSITIONS = "reply"
DEFAULT_STEPS = 30
DEFAULT_LEARNING_RATE = 0.04
DEFAULT_BATCH_SIZE = 4
_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 32  # by default, since they are all run again at every few steps

_Count = Annotated[
    WholeNumber, Field(ge=1, lt=INDEX_LIMIT), refusal("{field} must be a whole number from 1 up, not {given!r:.40}")
]
_Rate = Annotated[
    Float32, such_that(lambda rate: rate > 0), refusal("learning_rate must be a number above 0, not {given!r:.40}")
]
_HeldOut = Annotated[
    Float32,
    such_that(lambda amount: 0 < amount < 1 or (amount >= 1 and amount.is_integer())),
    refusal("held_out must be a number of examples from 1 up, or a share between 0 and 1; not {given!r:.40}"),
]
_Seed = Annotated[
    WholeNumber, Field(ge=0, lt=2**63), refusal("seed must be a whole number from 0 to 2**63 - 1, not {given!r:.40}")
]


@record(kw_only=True)
class TrainSpec(Spec):
    """The proto's TrainRequest describes the fields."""

    layers: LayerList | None = None
    positions: PositionsText = DEFAULT_POSITIONS
    steps: _Count = DEFAULT_STEPS
    learning_rate: _Rate = DEFAULT_LEARNING_RATE
    batch_size: _Count = DEFAULT_BATCH_SIZE
    held_out: _HeldOut | None = None
    seed: _Seed = 0

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        if "reply" in parse_positions(self.positions).spans:
            raise SteerlineError(
                f"positions {self.positions!r} name the span @reply, which a prompt lacks while its reply is "
                "generated; give reply, without the @"
            )
        return self

    def trained_layers(self, layers: int) -> tuple[int, ...]:
        """Returns its layers in a model of so many, ascending."""
        if self.layers is None:
            return (layers // 2,)
        return tuple(sorted(model_layers(self.layers, layers)))

    def held_out_count(self, examples: int) -> int:
        """Returns how many of so many examples to hold out: at least one."""
        if self.held_out is None:
            return min(math.ceil(_HELD_OUT_SHARE * examples), _MOST_HELD_OUT)
        if self.held_out < 1:
            return max(round(self.held_out * examples), 1)
        return int(self.held_out)

    def describe(self, layers: int) -> dict[str, object]:
        return {
            "layers": self.trained_layers(layers),
            "positions": self.positions,
            "steps": self.steps,
            "learning_rate": self.learning_rate,
            "batch_size": self.batch_size,
            "held_out": self.held_out,
            "seed": self.seed,
            **super().describe(layers),
        }
