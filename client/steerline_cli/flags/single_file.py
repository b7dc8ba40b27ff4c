"""Checking an `--out` that names one file, so that no work is done whose result cannot be written."""

from collections.abc import Sequence
from pathlib import Path

from steerline_data.errors import SteerlineError
from steerline_data.layers import LayerSpec, parse_layers
from steerline_data.readers.formats.inputs import Input, files_among
from steerline_data.readers.formats.tables import expand
from steerline_data.readers.vectors.writable import check_writable
from steerline_data.sites import space_of


def check_parquet_out(out: Path, inputs: Sequence[Input]) -> None:
    """Refuses an `out` that is no Parquet file's name, or is one of the inputs. Makes its folder."""
    if out.suffix != ".parquet" or out.is_dir():
        raise SteerlineError(f"--out must name a .parquet file, not {out}")
    input_files = [file.resolve() for file in expand(files_among(inputs))]
    if out.resolve() in input_files:
        raise SteerlineError(f"--out would overwrite the input, {out}")
    out.parent.mkdir(parents=True, exist_ok=True)


def check_vectors_out(out: Path, site: str, layers: LayerSpec) -> None:
    """Refuses an `out` whose format cannot hold a vector of this site and these layers. Makes its folder."""
    parsed_layers = parse_layers(layers)
    check_writable(out, space_of(site), None if parsed_layers == "all" else parsed_layers)
    out.parent.mkdir(parents=True, exist_ok=True)
