"""One tab's steers."""

import io
import json
import operator
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import steerline as sl
from steerline_play.work.library import Library
from steerline_play.work.steer_form import FIRST_SHARE, SteerForm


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
            alpha=FIRST_SHARE,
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
            if applied.vectors:  # the steer's and its gate's, unless the server holds them
                saved = Path(scratch, "vectors.safetensors")
                reduce(operator.or_, applied.vectors).save(saved)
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
