"""Reading vectors in any format, and `steerline vectors convert`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from steerline_data.errors import SteerlineError, about
from steerline_data.extras import require_extra
from steerline_data.layers import format_layers, parse_layers

if TYPE_CHECKING:
    from steerline_data.vectors import Vectors


def convert(
    source: Annotated[Path, Argument(metavar="FROM", help="A .safetensors, .gguf, .npy or .pt file.")],
    target: Annotated[Path, Argument(metavar="TO", help="A .safetensors or .gguf file.")],
    name: Annotated[str | None, Option(help="The vector to take from several, or a new name for the only one.")] = None,
    layers: Annotated[str | None, Option(help="The layers that a bare array's rows are for, such as 3,5-9.")] = None,
    model_hint: Annotated[str | None, Option(help="For GGUF: the model's type, such as llama.")] = None,
) -> None:
    """Convert vectors from other tools' formats, or to GGUF for llama.cpp and repeng."""
    from steerline_data.vector_files import MODEL_HINT, write_gguf
    from steerline_data.vectors import Vectors

    if target.suffix not in (".safetensors", ".gguf"):
        raise SteerlineError(f"TO must be a .safetensors or a .gguf file, not {target}")
    if target.resolve() == source.resolve():
        raise SteerlineError(f"TO would overwrite the input, {source}")
    chosen = None if layers is None else parse_layers(layers)
    if chosen == "all":
        raise SteerlineError("--layers must list them, as in 0-31: the file does not say how many the model has")
    vectors = read_vectors(source, chosen)
    if len(vectors) > 1 and name not in vectors and (name or target.suffix == ".gguf"):
        raise SteerlineError(f"{source} has several vectors; choose one with --name: {', '.join(vectors)}")
    if name:
        vectors = Vectors({name: vectors.get(name, next(iter(vectors.values())))}, vectors.metadata)
    written = {one: vectors.layers(one) for one in vectors}
    if target.suffix == ".gguf":
        ((name, rows),) = vectors.items()
        written[name] = write_gguf(target, rows, model_hint or vectors.metadata.get(MODEL_HINT, "unknown"))
        if rows[0].any():
            typer.echo("Warning: layer 0 is left out, because llama.cpp refuses a file that has it", err=True)
    else:
        vectors.save(target)
    for one, its in written.items():
        typer.echo(f"Wrote {one!r} (layers {format_layers(its)}, width {vectors.hidden}) to {target}")


def read_vectors(path: Path, layers: Sequence[int] | None = None) -> "Vectors":
    """`Vectors.load`, with torch's files too, and `layers` for the rows of a bare array."""
    from steerline_data.vector_files import place_rows, read_npy
    from steerline_data.vectors import TORCH_SUFFIXES, Vectors

    if path.suffix not in TORCH_SUFFIXES and layers is None:
        return Vectors.load(path)
    with about(str(path)):
        named = _read_pt(path) if path.suffix in TORCH_SUFFIXES else {}
        if path.suffix == ".npy":
            named = {path.stem: read_npy(path)}
        if layers is not None and (not named or any(isinstance(rows, Mapping) for rows in named.values())):
            raise SteerlineError("it names its own layers; leave --layers out")
        return Vectors(
            {one: rows if isinstance(rows, Mapping) else place_rows(rows, layers) for one, rows in named.items()}
        )


def _read_pt(path: Path) -> dict[str, Any]:
    """A tensor, {layer: row}, or a dict that gives names to either."""
    require_extra("server")
    import torch

    def arrays(value: object, depth: int) -> Any:
        if isinstance(value, Mapping) and depth:
            return {key: arrays(one, depth - 1) for key, one in value.items()}
        if not isinstance(value, torch.Tensor) or value.is_complex():
            raise SteerlineError(f"it holds a {type(value).__name__} where a tensor of real numbers should be")
        return value.detach().to_dense().float().numpy()

    with path.open("rb") as file:
        try:
            loaded = arrays(torch.load(file, map_location="cpu", weights_only=True), depth=2)
        except SteerlineError:
            raise
        except Exception as error:  # a damaged file can raise nearly anything
            raise SteerlineError(
                f"torch cannot read it with weights_only ({type(error).__name__}), and anything more would run code "
                "from the file; save only tensors"
            ) from None
    named = isinstance(loaded, dict) and all(isinstance(key, str) for key in loaded)
    return dict(loaded) if named else {path.stem: loaded}
