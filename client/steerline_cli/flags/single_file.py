"""Checking an `--out` that names one file."""

from collections.abc import Sequence
from pathlib import Path

from steerline_data.errors import SteerlineError
from steerline_data.layers import LayerSpec, parse_layers
from steerline_data.readers.formats.inputs import Input, files_among
from steerline_data.readers.formats.tables import expand
from steerline_data.readers.vectors.writable import check_writable
from steerline_data.sites import space_of


def check_out(out: Path, suffix: str, inputs: Sequence[Input]) -> None:
    """Finds out before the work, and not after it, that its result cannot go to `out`."""
    if out.suffix != suffix or out.is_dir():
        raise SteerlineError(f"--out must name a {suffix} file, not {out}")
    if out.resolve() in [file.resolve() for file in expand(files_among(inputs))]:
        raise SteerlineError(f"--out would overwrite the input, {out}")
    out.parent.mkdir(parents=True, exist_ok=True)


def check_vectors_out(out: Path, site: str, layers: LayerSpec) -> None:
    """Finds out before the work that a vector of this site and these layers cannot go to `out`."""
    listed = parse_layers(layers)
    check_writable(out, space_of(site), None if listed == "all" else listed)
    out.parent.mkdir(parents=True, exist_ok=True)
