"""`steerline vectors convert`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerline_cli.terminal import echo
from steerline_data.errors import SteerlineError
from steerline_data.layers import format_layers
from steerline_data.sites import STREAM


def convert(
    source: Annotated[Path, Argument(metavar="FROM", help=".safetensors, .gguf, .npy, .npz, .svec, .pt or .bin.")],
    target: Annotated[Path, Argument(metavar="TO", help="A .safetensors or .gguf file.")],
    name: Annotated[str | None, Option(help="The vector to take from several, or a new name for the only one.")] = None,
    layers: Annotated[str | None, Option(help="The layers that a bare array's rows are for, such as 3,5-9.")] = None,
    model_hint: Annotated[str | None, Option(help="For GGUF: the model's type, such as llama.")] = None,
    drop_embeddings: Annotated[
        bool, Option("--drop-embeddings", help="Row 0 is the embeddings, as in hidden_states: move each row down one.")
    ] = False,
    any_model: Annotated[
        bool, Option("--any-model", help="Leave out the record of its model, so that it steers any that it fits.")
    ] = False,
) -> None:
    """Convert vectors from other tools' formats, or to GGUF for llama.cpp and repeng."""
    from steerline_data.readers.vectors.gguf_files import MODEL_HINT, write_gguf
    from steerline_data.vectors import Vectors

    if target.suffix not in (".safetensors", ".gguf"):
        raise SteerlineError(f"TO must be a .safetensors or a .gguf file, not {target}")
    if target.resolve() == source.resolve():
        raise SteerlineError(f"TO would overwrite the input, {source}")
    if layers and drop_embeddings:
        raise SteerlineError("give either --layers, which says where each row goes, or --drop-embeddings")
    vectors = Vectors.load(source, layers=layers)
    if len(vectors) > 1 and name not in vectors and (name or target.suffix == ".gguf"):
        raise SteerlineError(f"{source} has several vectors; choose one with --name: {', '.join(vectors)}")
    if name:
        vectors = Vectors({name: vectors.get(name, next(iter(vectors.values())))}, vectors.metadata, site=vectors.site)
    if drop_embeddings:
        vectors = vectors.drop_embeddings()
    if any_model:
        vectors = vectors.for_any_model()
    written = {one: vectors.layers(one) for one in vectors}
    if target.suffix == ".gguf":
        if vectors.space != STREAM:
            raise SteerlineError(f"a GGUF control vector is added to {STREAM}, and this set is of {vectors.space}")
        ((name, rows),) = vectors.items()
        written[name] = write_gguf(target, rows, model_hint or vectors.metadata.get(MODEL_HINT, "unknown"))
        if rows[0].any():
            echo("Warning: layer 0 is left out, because llama.cpp refuses a file that has it", err=True)
    else:
        vectors.save(target)
    for one, its in written.items():
        echo(f"Wrote {one!r} (layers {format_layers(its)}, width {vectors.hidden}) to {target}")
