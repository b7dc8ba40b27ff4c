"""`steerline vectors`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from steerline_cli import options, prompts
from steerline_cli.convert import convert, read_vectors
from steerline_cli.progress import progress
from steerline_data.errors import SteerlineError

app = typer.Typer(help="Make, convert and inspect vector sets.", no_args_is_help=True)
app.command()(convert)


@app.command()
def extract(
    file: Annotated[
        Path, Argument(metavar="PROMPTS", help="Pairs, labelled prompts, or the positive prompts. Quote a glob.")
    ],
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="The vector set to write.")],
    negatives: Annotated[Path | None, Argument(metavar="[NEGATIVES]", help="The negative prompts.")] = None,
    label_column: Annotated[str | None, Option(help="A column with two values, which gives each row's side.")] = None,
    positive: Annotated[str | None, Option(help="The positive label. Default: 1, true, yes or positive.")] = None,
    name: Annotated[str | None, Option(help="The vector's name. Default: the name of --out.")] = None,
    unit: Annotated[bool, Option("--unit", help="Scale each layer's row to length 1.")] = False,
    layers: prompts.Layers = "all",
    positions: prompts.ReadPositions = None,
    pool: prompts.Pool = None,
    model: options.Model = None,
    server: options.Server = None,
    dtype: options.Dtype = None,
    engine: options.Engine = None,
    device: options.Device = None,
    encoding: prompts.Encoding = None,
    text_column: prompts.TextColumn = None,
    id_column: prompts.IdColumn = None,
    chat: prompts.Chat = False,
    prefill: prompts.Prefill = "",
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Write the mean difference between positive and negative prompts, and print its held-out accuracy."""
    import numpy as np

    from steerline_cli.contrast import read_contrast
    from steerline_cli.single_file import check_out
    from steerline_data.prompt_files import PromptFormat
    from steerline_data.reading import Reading
    from steerline_data.vectors import Vectors

    check_out(out, ".safetensors")
    reading = Reading(layers, positions, pool)
    contrast = read_contrast(
        file, negatives, label_column, positive, PromptFormat(text_column, id_column, chat, prefill, encoding=encoding)
    )
    with options.open_model(model, server, dtype, engine, device) as client:
        if show_tokens:
            prompts.show(client, contrast.prompts[0], [reading.where], pooled=bool(pool))
        with progress("Reading states") as report:
            results = client.capture(contrast.prompts, **vars(reading), progress=report)
    states, manifest = results.to_numpy(), results.manifest
    if len(states) != len(contrast.prompts):
        raise SteerlineError(f"positions {reading.where!r} give several states for a prompt; add --pool mean")
    difference, accuracy = contrast.mean_difference(states), contrast.held_out_accuracy(states)
    norms = np.linalg.norm(difference, axis=1)
    if not norms.any():
        raise SteerlineError(f"the two sides have the same states at positions {reading.where!r}")
    rows = difference / np.where(norms > 0, norms, 1)[:, None] if unit else difference
    method = f"{'unit ' if unit else ''}mean difference, {pool + ' of ' if pool else ''}{reading.where}"
    metadata = {"model": manifest.model, "revision": manifest.revision, "dtype": manifest.dtype, "method": method}
    Vectors({name or out.stem: dict(zip(manifest.request["layers"], rows, strict=True))}, metadata).save(out)

    typer.echo(f"{contrast}\n{'layer':>5} {'accuracy':>9} {'norm':>10}")
    for slot, layer in enumerate(manifest.request["layers"]):
        share = "-" if accuracy is None else f"{accuracy[slot]:.3f}"
        typer.echo(f"{layer:5} {share:>9} {norms[slot]:10.4g}")
    typer.echo(f"Wrote {name or out.stem!r} to {out}")


@app.command()
def show(file: Annotated[Path, Argument(help="A vector set.")]) -> None:
    """Print a vector set's metadata, and each vector's layers and norms."""
    import numpy as np

    from steerline_data.layers import format_layers

    vectors = read_vectors(file)
    for key, value in sorted(vectors.metadata.items()):
        typer.echo(f"{key}: {value}")
    typer.echo(f"width: {vectors.hidden}\nhash: {vectors.hash}")
    for name, rows in vectors.items():
        layers = vectors.layers(name)
        norms = np.linalg.norm(rows[layers].astype(float), axis=1)
        spread = f", norm {norms.min():.4g} to {norms.max():.4g}" if layers else ""
        typer.echo(f"{name}: layers {format_layers(layers)}{spread}")
