"""One steer, as the user is editing it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import steerline as sl
from steerline_play.work.library import Library

OPS = ("add", "project_out", "clamp", "replace", "zero")
SCALES = ("absolute", "relative")
OPS_WITHOUT_SCALE = ("project_out", "zero")
_FIELDS_WITH_CONTROLS = ("vector", "layers", "alpha", "op", "scale", "positions")
FIRST_SHARE = 0.3  # of the state's norm
_WIDEST_SHARE = 1.0
_WIDEST_OVER_FIRST = 3  # how far the slider of an absolute dose reaches


@dataclass(eq=False)
class SteerForm:
    """A steer's fields as they stand on the screen, where they may be wrong."""

    vector: str
    layers: str
    alpha: float | None
    op: str
    scale: str
    positions: str
    first: sl.Steer  # as it came
    is_on: bool = True

    @classmethod
    def of(cls, steer: sl.Steer) -> Self:
        layers = steer.to_dict()["layers"]
        return cls(str(steer.vector), layers, steer.alpha, steer.op, steer.scale, steer.positions, first=steer)

    @property
    def widest_dose(self) -> float:
        """How far the dose's slider reaches on either side of 0."""
        if self.op == "project_out" or self.scale == "relative":
            return _WIDEST_SHARE
        has_its_first_dose = self.first.scale == "absolute" and self.first.alpha != 0
        return _WIDEST_OVER_FIRST * (abs(self.first.alpha) if has_its_first_dose else 1)

    @property
    def other_fields(self) -> dict[str, Any]:
        """The fields that have no control, such as a site or a gate. The op `zero` takes only a place."""
        fields = {name: value for name, value in self.first.to_dict().items() if name not in _FIELDS_WITH_CONTROLS}
        if self.op == "zero":
            return {name: value for name, value in fields.items() if name in ("site", "heads")}
        return fields

    def choose_op(self, op: str) -> None:
        """Another op than the first starts as relative, since nobody knows a state's size by heart."""
        self.op = op
        self.choose_scale(self.first.scale if op == self.first.op else "relative")

    def choose_scale(self, scale: str) -> None:
        self.scale = scale
        self.alpha = self._starting_dose()  # since the number that was there meant something else

    def _starting_dose(self) -> float:
        if (self.op, self.scale) == (self.first.op, self.first.scale):
            return self.first.alpha
        if self.op == "project_out":
            return 1.0
        dose = FIRST_SHARE if self.scale == "relative" else 1.0
        if self.op == "add":  # what is added at one layer stays in the stream, so the layers share the dose
            dose /= max(len(self.listed_layers()), 1)
        return float(f"{dose:.2g}")

    @property
    def meaning(self) -> str:
        """Says what the steer does to a state."""
        length = "dose times its norm" if self.scale == "relative" else "dose"
        addend = "dose times its norm, along the vector" if self.scale == "relative" else "dose times the vector"
        meanings = {
            "add": f"Adds to each state: {addend}.",
            "project_out": "Takes this share of each state's part along the vector away.",
            "clamp": f"Sets each state's part along the vector to: {length}.",
            "replace": f"Puts in each state's place: {addend}.",
            "zero": "Sets each state to zero.",
        }
        return meanings[self.op]

    def listed_layers(self) -> tuple[int, ...]:
        """Returns the layers that the text lists, or none if it is no list."""
        try:
            layers = sl.Steer(self.vector, self.layers).layers
        except sl.SteerlineError:
            return ()
        return layers if isinstance(layers, tuple) else ()

    def steer(self, library: Library) -> sl.Steer:
        """Returns the steer, or raises an error that says what is wrong with it."""
        if self.op == "zero":
            return sl.Steer(layers=self.layers, op="zero", positions=self.positions, **self.other_fields)
        if self.alpha is None:
            raise sl.SteerlineError("the dose is empty; give a number")
        steer = sl.Steer(
            self.vector,
            self.layers,
            op=self.op,
            alpha=self.alpha,
            scale="absolute" if self.op in OPS_WITHOUT_SCALE else self.scale,
            positions=self.positions,
            **self.other_fields,
        )
        _check_has_rows(steer, library.layers(self.vector))
        return steer


def _check_has_rows(steer: sl.Steer, layers_with_rows: list[int]) -> None:
    """Refuses what the server would refuse too, so that the message stands beside the steer."""
    if steer.from_layer is not None or not isinstance(steer.layers, tuple):
        return
    for layer in steer.layers:
        if layer not in layers_with_rows:
            available = replace(steer, layers=layers_with_rows).to_dict()["layers"]
            raise sl.SteerlineError(f"this vector has nothing at layer {layer}; its layers are {available}")
