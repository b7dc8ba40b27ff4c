"""The flags that give an experiment its cases: a file of them, or a grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from steerline_cli.flags.capture import Heads, Site
from steerline_cli.flags.options import parse_numbers
from steerline_cli.flags.steers import parse_steers
from steerline_data.errors import SteerlineError
from steerline_data.layers import GridLayerSpec, parse_layers
from steerline_data.sites import DEFAULT_SITE

if TYPE_CHECKING:
    import steerline as sl
    from steerline_data.cases import Cases


@dataclass(frozen=True)
class CaseFlags:
    cases: Annotated[
        Path | None,
        Option(metavar="FILE.jsonl", help='Each line is {"case": NAME, "steers": [...]}, perhaps with a "system".'),
    ] = None
    background: Annotated[
        list[str] | None, Option(metavar="JSON", help="A steer for every case, and the baseline. May be repeated.")
    ] = None
    alphas: Annotated[str, Option(help="A grid's strengths, as in --alphas=-1,1.")] = ""
    vector: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Only this one in the grid. May be repeated."),
    ] = None
    feature: Annotated[
        list[int] | None, Option(metavar="N", help="An SAE's feature for the grid, in place of vectors. Repeatable.")
    ] = None
    features_of: Annotated[
        str | None, Option(metavar="NAME", help="The SAE that --feature means, where there are several.")
    ] = None
    layers: Annotated[
        str | None, Option(help="A case for each: a list such as 3,5-9. Default: all at which each vector has a row.")
    ] = None
    band: Annotated[
        list[str] | None,
        Option(metavar="LAYERS", help="Layers to steer together as one case, such as 10-14. May be repeated."),
    ] = None
    op: Annotated[str, Option(help="add, project_out, clamp, replace or zero.")] = "add"
    scale: Annotated[str, Option(help="absolute, or relative to the state's norm.")] = "absolute"
    positions: Annotated[
        str, Option(help="all, prompt, last, answer, reply, @span, or indices. last is far quicker.")
    ] = "all"
    site: Site = DEFAULT_SITE
    heads: Heads = ""

    def read(self, sets: Sequence["sl.Vectors | sl.Sae"], info: "sl.Info | None" = None) -> "Cases":
        """Returns the cases.

        A grid may be over the server's own vectors or SAE. So a command reads the cases without `info` to check the
        flags before a model loads, and again with it.
        """
        from steerline_data.cases import Cases
        from steerline_data.readers.cases import read_cases

        return Cases(
            vectors=self._grid_vectors(sets, info),
            alphas=parse_numbers(self.alphas, "--alphas"),
            layers=self._grid_layers(),
            op=self.op,
            scale=self.scale,
            positions=self.positions,
            site=self.site,
            heads=self.heads,
            sae=self._grid_sae(sets, info),
            features=self.feature or (),
            named=read_cases(self.cases) if self.cases else None,
            background=parse_steers(self.background, "--background"),
        )

    def _grid_layers(self) -> GridLayerSpec:
        """Returns the layers of --layers, and then the bands."""
        if self.layers is None:
            return self.band or "all"
        layers = parse_layers(self.layers)
        if not self.band:
            return layers
        if layers == "all":
            raise SteerlineError("beside --band, --layers must list its layers, as in 0-29")
        return [*layers, *self.band]

    def _grid_vectors(self, sets: Sequence["sl.Vectors | sl.Sae"], info: "sl.Info | None") -> list[str]:
        """Returns the names that --vector gives, or else all in the files, or else all that the server holds."""
        from steerline_data.vectors import vector_layers

        named = self.vector or []
        if not self.alphas or self.op == "zero" or self.feature:
            return named
        in_files = list(vector_layers(sets))
        if info is None:
            return named or in_files or ["any"]  # which stands for the server's, until they are known
        default = in_files or list(info.vectors)
        if not default:
            raise SteerlineError("there is no vector to sweep; give --vectors FILE, or an SAE's --feature N")
        for name in named:
            if name not in in_files and name not in info.vectors:
                raise SteerlineError(f"vector {name!r} is unknown; the vectors are {', '.join(default)}")
        return named or default

    def _grid_sae(self, sets: Sequence["sl.Vectors | sl.Sae"], info: "sl.Info | None") -> str | None:
        """Returns the name that --features-of gives, or else that of the one --sae, or else the server's one SAE."""
        from steerline_data.sae import Sae

        if self.features_of or not self.feature:
            return self.features_of
        names = [sae.name for sae in sets if isinstance(sae, Sae)]
        if not names:
            names = info.saes if info else ["any"]  # which stands for the server's, until they are known
        if not names:
            raise SteerlineError("--feature needs an SAE; give --sae NAME=PATH")
        if len(names) > 1:
            raise SteerlineError(f"--feature could mean any of the SAEs {', '.join(names)}; give --features-of NAME")
        return names[0]
