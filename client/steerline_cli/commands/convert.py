"""`steerline vectors convert`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError
from steerline_data.layers import format_layers


def convert(
    from_file: Annotated[Path, Argument(metavar="FROM", help=".safetensors, .gguf, .npy, .npz, .svec, .pt or .bin.")],
    to_file: Annotated[Path, Argument(metavar="TO", help="A .safetensors or .gguf file.")],
    name: Annotated[str | None, Option(help="The vector to take from several, or a new name for the only one.")] = None,
    layers: Annotated[
        str | None, Option(help="The layers to keep, or those that a bare array's rows are for, such as 3,5-9.")
    ] = None,
    model_hint: Annotated[str | None, Option(help="For GGUF: the model's type, such as llama.")] = None,
    drop_embeddings: Annotated[
        bool, Option("--drop-embeddings", help="Row 0 is the embeddings, as in hidden_states: move each row down one.")
    ] = False,
    any_model: Annotated[
        bool, Option("--any-model", help="Leave out the record of its model, so that it steers any that it fits.")
    ] = False,
) -> None:
    """Convert vectors from other tools' formats, or to GGUF for llama.cpp and repeng."""
    from steerline_data.readers.vectors.writable import check_writable, is_gguf
    from steerline_data.vectors import Vectors

    check_writable(to_file)
    if to_file.resolve() == from_file.resolve():
        raise SteerlineError(f"TO would overwrite the input, {from_file}")
    if layers and drop_embeddings:
        raise SteerlineError("give --drop-embeddings without --layers; then convert the result with --layers")
    vectors = Vectors.load(from_file, layers=layers, name=name or None)
    if drop_embeddings:
        vectors = vectors.drop_embeddings()
    if any_model:
        vectors = vectors.for_any_model()
    vectors.save(to_file, model_hint=model_hint)
    first_layer = 1 if is_gguf(to_file) else 0  # GGUF has no place for layer 0
    for vector_name in vectors:
        written = [layer for layer in vectors.layers(vector_name) if layer >= first_layer]
        echo(f"Wrote {vector_name!r} (layers {format_layers(written)}, width {vectors.hidden}) to {to_file}")
