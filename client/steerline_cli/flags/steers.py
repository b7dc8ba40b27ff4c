"""The flags that give vector sets, SAEs and steers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from steerline_data.errors import SteerlineError, error_context

if TYPE_CHECKING:
    import steerline as sl
    from steerline_data.tuned.description import TunedSteer

VectorFiles = Annotated[
    list[Path] | None, Option("--vectors", help="A vector set, or another tool's file. Repeatable.")
]
Saes = Annotated[
    list[str] | None,
    Option("--sae", metavar="NAME=PATH", help="An SAE of SAELens, sparsify or Gemma Scope. Repeatable."),
]
_SAE = re.compile(r"(?P<name>[^=]+)=(?P<path>.+?)(?:@(?P<site>\w+):(?P<layer>\d{1,4})(?P<center>:center)?)?")


@dataclass(frozen=True)
class SteerFlags:
    vectors: VectorFiles = None
    sae: Saes = None
    steer: Annotated[
        list[str] | None,
        Option(metavar="JSON", help='Such as \'{"vector": "v", "layers": [12], "alpha": 4}\'. May be repeated.'),
    ] = None
    tuned: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="The steer that `steerline tune` left there, with its vector. May be repeated."),
    ] = None

    def steers(self) -> list["sl.Steer"]:
        """Returns the steers of --tuned, and then those of --steer."""
        tuned_steers = [steer for tuned in self._tuned_by_name.values() for steer in tuned.steers]
        return [*tuned_steers, *parse_steers(self.steer, "--steer")]

    def load_sets(self) -> list["sl.Vectors | sl.Sae"]:
        return load_sets(self.vectors, self.sae, self._tuned_by_name.values())

    def load_steered_sets(self) -> list["sl.Vectors | sl.Sae"]:
        """Does `load_sets` for a command in which only steers can use them."""
        sets = self.load_sets()
        if sets and not self.steers():
            raise SteerlineError("--vectors or --sae alone steers nothing; add a --steer")
        return sets

    @cached_property
    def _tuned_by_name(self) -> dict[str, "TunedSteer"]:
        return read_tuned(self.tuned)


def read_tuned(folders: list[Path] | None) -> dict[str, "TunedSteer"]:
    """Returns the steer in each folder of --tuned, by the name of its vector."""
    from steerline_data.tuned.description import read_tuned_steer

    by_name = {}
    for folder in folders or ():
        tuned = read_tuned_steer(folder)
        if tuned.name in by_name:
            raise SteerlineError(
                f"the vector of {folder} is named {tuned.name!r}, as is that of an earlier --tuned; "
                "leave one out, or tune it again from a trait file with another `name`"
            )
        by_name[tuned.name] = tuned
    return by_name


def parse_steers(texts: list[str] | None, flag: str) -> list["sl.Steer"]:
    from steerline_data.steer import Steer

    with error_context(flag):
        return [Steer.from_json(text) for text in texts or ()]


def load_sets(
    files: list[Path] | None, saes: list[str] | None = None, tuned: Iterable["TunedSteer"] = ()
) -> list["sl.Vectors | sl.Sae"]:
    """Returns the sets of --vectors and --tuned, and then the SAEs of --sae. Sets of one space and width become one."""
    from steerline_data.vectors import Vectors

    sets = [Vectors.load(file) for file in files or ()]
    sets += [steer.vectors for steer in tuned]
    by_space_and_width: dict[tuple[str, int], Vectors] = {}
    for vectors in sets:
        key = (vectors.space, vectors.hidden)
        if key in by_space_and_width:
            vectors = by_space_and_width[key] | vectors
        by_space_and_width[key] = vectors
    return [*by_space_and_width.values(), *map(load_sae, saes or ())]


def load_sae(text: str) -> "sl.Sae":
    from steerline_data.sae import Sae

    match = _SAE.fullmatch(text)
    if not match:
        raise SteerlineError(f"--sae takes NAME=PATH, or NAME=PATH@SITE:LAYER; not {text!r:.80}")
    return Sae.load(
        Path(match["path"]).expanduser(),
        match["name"],
        site=match["site"],
        layer=int(match["layer"]) if match["layer"] else None,
        center=True if match["center"] else None,  # None leaves it to the SAE's own files
    )
