"""`steerline vectors convert`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError
from steerline_data.layers import format_layers


def convert(
    source: Annotated[Path, Argument(metavar="FROM", help=".safetensors, .gguf, .npy, .npz, .svec, .pt or .bin.")],
    target: Annotated[Path, Argument(metavar="TO", help="A .safetensors or .gguf file.")],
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

    check_writable(target)
    if target.resolve() == source.resolve():
        raise SteerlineError(f"TO would overwrite the input, {source}")
    if layers and drop_embeddings:
        raise SteerlineError("give --drop-embeddings without --layers; then convert the result with --layers")
    vectors = Vectors.load(source, layers=layers, name=name or None)
    if drop_embeddings:
        vectors = vectors.drop_embeddings()
    if any_model:
        vectors = vectors.for_any_model()
    vectors.save(target, model_hint=model_hint)
    for one in vectors:
        written = [layer for layer in vectors.layers(one) if layer > 0 or not is_gguf(target)]
        echo(f"Wrote {one!r} (layers {format_layers(written)}, width {vectors.hidden}) to {target}")
