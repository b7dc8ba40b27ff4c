"""A steer: the same object in gRPC, Python and the command line."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Real
from typing import Any, cast

from steerline_data.errors import SteerlineError, about
from steerline_data.layers import LayerSpec, model_layers, parse_layers
from steerline_data.positions import parse_positions

OPS = ("add", "project_out", "clamp")
SCALES = ("absolute", "relative")
_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class Steer:
    """A change to the residual stream, along a named vector. docs/steering.md defines each field."""

    vector: str
    layers: LayerSpec
    _: KW_ONLY
    op: str = "add"
    alpha: float = 1.0
    scale: str = "absolute"
    keep_norm: bool = False
    positions: str = "all"
    from_layer: int | None = None
    when: Mapping[str, Any] | None = field(default=None, hash=False)  # {"vector": NAME, "above" or "below": NUMBER}

    def __post_init__(self) -> None:
        if not isinstance(self.vector, str) or not self.vector:
            raise SteerlineError(f"vector must be a vector's name, not {self.vector!r:.40}")
        if self.op not in OPS:
            raise SteerlineError(f"op {self.op!r} is unknown; use one of {', '.join(OPS)}")
        if self.scale not in SCALES:
            raise SteerlineError(f"scale {self.scale!r} is unknown; use one of {', '.join(SCALES)}")
        if self.op == "project_out" and self.scale == "relative":
            raise SteerlineError("scale 'relative' has no meaning for op 'project_out'; leave scale out")
        if not isinstance(self.keep_norm, bool):
            raise SteerlineError(f"keep_norm must be true or false, not {self.keep_norm!r}")
        parse_positions(self.positions)
        if self.from_layer is not None:
            with about("from_layer"):
                object.__setattr__(self, "from_layer", parse_layers([self.from_layer])[0])
        object.__setattr__(self, "layers", parse_layers(self.layers))
        object.__setattr__(self, "alpha", check_number(self.alpha, "alpha"))
        if self.when is not None:
            object.__setattr__(self, "when", _checked_gate(self.when))

    def describe(self, layers: int) -> dict[str, Any]:
        """The steer's fields, with `all` spelled out for a model of so many layers."""
        return vars(self) | {"layers": model_layers(self.layers, layers)}

    @classmethod
    def from_json(cls, text: str) -> "Steer":
        try:
            given = json.loads(text)
        except ValueError as error:
            raise SteerlineError(f"a steer must be JSON: {error}") from None
        return steer_from_fields(given)


def steer_from_fields(given: object) -> Steer:
    if not isinstance(given, dict) or not {"vector", "layers"} <= given.keys():
        raise SteerlineError('a steer is an object with at least {"vector": NAME, "layers": [N]}')
    known = [one.name for one in fields(Steer)]
    if unknown := sorted(given.keys() - known):
        raise SteerlineError(f"a steer has no field {unknown[0]!r}; its fields are {', '.join(known)}")
    return Steer(**given)


def check_number(given: object, name: str) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not abs(cast(float, given)) <= _FLOAT32_MAX:
        raise SteerlineError(f"{name} must be a finite number that fits float32, not {given!r:.40}")
    return float(given)


def _checked_gate(when: object) -> dict[str, Any]:
    for side in ("above", "below"):
        if isinstance(when, Mapping) and when.keys() == {"vector", side} and isinstance(when["vector"], str):
            return {"vector": when["vector"], side: check_number(when[side], f"when.{side}")}
    raise SteerlineError(
        f'when must be {{"vector": NAME, "above": NUMBER}}, or the same with "below"; not {when!r:.80}'
    )
