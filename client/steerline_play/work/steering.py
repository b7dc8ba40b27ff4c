"""One tab's steers, as the user is editing them."""

import io
import json
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import steerline as sl
from steerline_play.work.library import Library

OPS = ("add", "project_out", "clamp", "replace", "zero")
SCALES = ("absolute", "relative")
OPS_WITHOUT_SCALE = ("project_out", "zero")
_FIELDS_WITH_CONTROLS = ("vector", "layers", "alpha", "op", "scale", "positions")
_FIRST_DOSE = 0.3  # of the state's norm
_WIDEST_RELATIVE_DOSE = 1.0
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
    is_on: bool = True
    first_alpha: float = 1.0  # the dose that it came with, if that was absolute
    other_fields: dict[str, Any] = field(default_factory=dict)  # which have no control, such as a tuned steer's site

    @classmethod
    def of(cls, steer: sl.Steer) -> Self:
        fields = steer.to_dict()
        form = cls(str(steer.vector), fields["layers"], steer.alpha, steer.op, steer.scale, steer.positions)
        form.other_fields = {name: value for name, value in fields.items() if name not in _FIELDS_WITH_CONTROLS}
        if steer.scale == "absolute" and steer.alpha:
            form.first_alpha = abs(steer.alpha)
        return form

    @property
    def widest_dose(self) -> float:
        """How far the dose's slider reaches on either side of 0."""
        if self.op == "project_out" or self.scale == "relative":
            return _WIDEST_RELATIVE_DOSE
        return _WIDEST_OVER_FIRST * self.first_alpha

    @property
    def other_fields_in_use(self) -> dict[str, Any]:
        if self.op == "zero":
            return {name: value for name, value in self.other_fields.items() if name in ("site", "heads")}
        return self.other_fields

    def choose_op(self, op: str) -> None:
        """Clamping and replacing start as relative, since nobody knows a state's size by heart."""
        self.op = op
        self.choose_scale("relative" if op in ("clamp", "replace") else self.scale)

    def choose_scale(self, scale: str) -> None:
        """Starts from a moderate dose, since the number that was there meant something else."""
        self.scale = scale
        if self.op == "project_out":
            self.alpha = 1.0
        else:
            self.alpha = _FIRST_DOSE if scale == "relative" else self.first_alpha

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
            return sl.Steer(layers=self.layers, op="zero", positions=self.positions, **self.other_fields_in_use)
        if self.alpha is None:
            raise sl.SteerlineError("the dose is empty; give a number")
        steer = sl.Steer(
            self.vector,
            self.layers,
            op=self.op,
            alpha=self.alpha,
            scale="absolute" if self.op in OPS_WITHOUT_SCALE else self.scale,
            positions=self.positions,
            **self.other_fields_in_use,
        )
        _check_has_rows(steer, library.layers(self.vector))
        return steer


@dataclass(frozen=True)
class Applied:
    """Steers, with the vector sets that a call must bring for them."""

    steers: Sequence[sl.Steer] = ()
    vectors: Sequence[sl.Vectors] = ()

    def keywords(self) -> dict[str, Any]:
        """Returns those of a call's `steers` and `vectors` that are not empty."""
        given = {"steers": list(self.steers), "vectors": list(self.vectors)}
        return {name: members for name, members in given.items() if members}


class Steering:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.forms: list[SteerForm] = []

    def add(self, vector: str) -> None:
        """Adds a steer along the vector, at its middle layer."""
        steer = sl.Steer(
            vector,
            [self.library.middle_layer(vector)],
            alpha=_FIRST_DOSE,
            scale="relative",
            positions="reply",
            site=self.library.site(vector),
        )
        self.forms.append(SteerForm.of(steer))

    def take(self, steers: Sequence[sl.Steer], vectors: sl.Vectors) -> None:
        """Makes these the only steers that are on. They replace any along the same vectors, and the rest stay, off."""
        kept_names = {}
        for name in vectors:
            kept_names[name] = self.library.add(vectors.only([name]))
        taken = [SteerForm.of(_renamed(steer, kept_names)) for steer in steers]
        others = [form for form in self.forms if form.vector not in kept_names.values()]
        for form in others:
            form.is_on = False
        self.forms = [*taken, *others]

    def remove(self, form: SteerForm) -> None:
        self.forms = [other for other in self.forms if other is not form]

    def problem(self, form: SteerForm) -> str:
        """Returns what is wrong with one steer, or ""."""
        try:
            form.steer(self.library)
        except sl.SteerlineError as error:
            return str(error)
        return ""

    @property
    def has_problem(self) -> bool:
        return any(self.problem(form) for form in self.forms if form.is_on)

    def applied(self) -> Applied:
        """Returns the steers that are on."""
        return self._applied([form for form in self.forms if form.is_on])

    def archive(self, form: SteerForm) -> bytes:
        """Returns a zip of one steer: `steer.jsonl`, for --cases or --presets, and its `vectors.safetensors`."""
        applied = self._applied([form])
        case = {"case": form.vector, "steers": [steer.to_dict() for steer in applied.steers]}
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive, tempfile.TemporaryDirectory() as scratch:
            archive.writestr("steer.jsonl", json.dumps(case) + "\n")
            for vectors in applied.vectors:  # there is one, unless the server holds it
                saved = Path(scratch, "vectors.safetensors")
                vectors.save(saved)
                archive.write(saved, saved.name)
        return content.getvalue()

    def _applied(self, forms: Sequence[SteerForm]) -> Applied:
        steers = [form.steer(self.library) for form in forms]
        names = [str(steer.vector) for steer in steers if steer.vector]
        names += [steer.when["vector"] for steer in steers if steer.when]
        return Applied(steers, self.library.sets(names))


def _renamed(steer: sl.Steer, new_names: Mapping[str, str]) -> sl.Steer:
    """Returns the steer with its vector, and its gate's, under their new names."""
    gate = steer.when
    if gate:
        gate = {**gate, "vector": new_names.get(gate["vector"], gate["vector"])}
    return replace(steer, vector=new_names[str(steer.vector)], when=gate)


def _check_has_rows(steer: sl.Steer, layers_with_rows: list[int]) -> None:
    """Refuses what the server would refuse too, so that the message stands beside the steer."""
    if steer.from_layer is not None or not isinstance(steer.layers, tuple):
        return
    for layer in steer.layers:
        if layer not in layers_with_rows:
            available = replace(steer, layers=layers_with_rows).to_dict()["layers"]
            raise sl.SteerlineError(f"this vector has nothing at layer {layer}; its layers are {available}")
