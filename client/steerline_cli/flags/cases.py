"""The flags that give an experiment its cases: a file of them, or a grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from steerline_cli.flags import options
from steerline_data.errors import SteerlineError

if TYPE_CHECKING:
    import steerline as sl
    from steerline_data.cases import Cases


@dataclass(frozen=True)
class CaseFlags:
    cases: Annotated[
        Path | None, Option(metavar="FILE.jsonl", help='Each line is {"case": NAME, "steers": [...]}.')
    ] = None
    background: Annotated[
        list[str] | None, Option(metavar="JSON", help="A steer for every case, and the baseline. May be repeated.")
    ] = None
    alphas: Annotated[str, Option(help="A grid's strengths, as in --alphas=-1,1.")] = ""
    vector: Annotated[list[str] | None, Option(metavar="NAME", help="Only this one in the grid. May be repeated.")] = (
        None
    )
    layers: Annotated[str, Option(help="all (where each vector has a row), or a list such as 3,5-9.")] = "all"
    op: Annotated[str, Option(help="add, project_out, clamp, replace or zero.")] = "add"
    scale: Annotated[str, Option(help="absolute, or relative to the state's norm.")] = "absolute"
    positions: Annotated[str, Option(help="all, prompt, last, answer, @span, or indices. last is far quicker.")] = "all"
    site: options.Site = "resid_post"
    heads: options.Heads = ""

    def read(self, held: Sequence["sl.Vectors | sl.Sae"], served: "sl.Info | None" = None) -> "Cases":
        """Without `served`, only checks the flags, as before a model loads."""
        from steerline_data.cases import Cases
        from steerline_data.readers.cases import read_cases

        names = self.vector or []
        if self.alphas and self.op != "zero":
            if not (known := list(vector_layers(held, None) or (served.vectors if served else names or ["any"]))):
                raise SteerlineError("there is no vector to sweep; give --vectors FILE")
            if unknown := [name for name in names if name not in vector_layers(held, served) and served]:
                raise SteerlineError(f"vector {unknown[0]!r} is unknown; the vectors are {', '.join(known)}")
            names = names or known
        grid: dict[str, Any] = {
            name: getattr(self, name) for name in ("layers", "op", "scale", "positions", "site", "heads")
        }
        return Cases(
            names,
            options.parse_numbers(self.alphas, "--alphas"),
            **grid,
            named=read_cases(self.cases) if self.cases else None,
            background=options.parse_steers(self.background, "--background"),
        )


def vector_layers(held: Sequence["sl.Vectors | sl.Sae"], served: "sl.Info | None") -> dict[str, list[int]]:
    from steerline_data.vectors import Vectors

    own = {name: one.layers(name) for one in held if isinstance(one, Vectors) for name in one}
    return (served.vectors if served else {}) | own
