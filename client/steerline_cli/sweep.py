"""`steerline sweep`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from steerline_cli import options, prompts
from steerline_cli.progress import progress
from steerline_data.errors import SteerlineError


def sweep(
    files: prompts.PromptFiles,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write. The same command resumes it.")],
    alphas: Annotated[str, Option(help="The strengths, as in --alphas=-1,1.")],
    choices: options.Choices = "",
    values: options.Values = "",
    vectors: options.VectorFiles = None,
    vector: Annotated[list[str] | None, Option(metavar="NAME", help="Sweep only this one. May be repeated.")] = None,
    layers: Annotated[str, Option(help="all (where each vector has a row), or a list such as 3,5-9.")] = "all",
    op: Annotated[str, Option(help="add, project_out or clamp.")] = "add",
    scale: Annotated[str, Option(help="absolute, or relative to the state's norm.")] = "absolute",
    positions: Annotated[str, Option(help="all, prompt, last, answer, or indices. last is far quicker.")] = "all",
    logprobs: Annotated[bool, Option("--logprobs", help="Fill in logprobs and mass on steered rows too.")] = False,
    skip_too_long: options.SkipTooLong = False,
    model: options.Model = None,
    server: options.Server = None,
    dtype: options.Dtype = None,
    engine: options.Engine = None,
    device: options.Device = None,
    ray: options.Ray = None,
    ray_workers: options.RayWorkers = None,
    encoding: prompts.Encoding = None,
    text_column: prompts.TextColumn = None,
    id_column: prompts.IdColumn = None,
    keep: prompts.Keep = "",
    chat: prompts.Chat = False,
    prefill: prompts.Prefill = "",
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Score every prompt under each vector, layer and alpha, and unsteered."""
    from steerline_data.layers import parse_layers
    from steerline_data.prompt_files import split_row
    from steerline_data.steer import Steer
    from steerline_data.vectors import Vectors

    rows, labels = prompts.read(files, encoding, text_column, id_column, keep, chat, prefill, scored=True)
    listed, strengths = split_row(choices), options.parse_numbers(alphas, "--alphas")
    numbers, chosen, held = (
        options.parse_numbers(values, "--values"),
        parse_layers(layers),
        options.load_vectors(vectors),
    )
    Steer("any", chosen, op=op, scale=scale, positions=positions)  # checks the flags before a model loads
    with options.open_model(model, server, dtype, engine, device, ray, ray_workers) as client:
        known = {name: held.layers(name) for name in held} if held else client.info().vectors
        if not known:
            raise SteerlineError("there is no vector to sweep; give --vectors FILE")
        names = vector or list(known)
        if unknown := [name for name in names if name not in known]:
            raise SteerlineError(f"vector {unknown[0]!r} is unknown; the vectors are {', '.join(known)}")
        if show_tokens:
            prompts.show(client, rows[0], [positions], listed)
        grid = len(strengths) * sum(len(known[name] if chosen == "all" else chosen) for name in names)
        tokens = sum(one.count for one in client.tokenize(rows, listed))
        typer.echo(
            f"{len(rows):,} prompts ({tokens:,} tokens) x ({grid:,} steers at {positions!r} + the baseline) "
            f"= {len(rows) * (grid + 1):,} scores",
            err=True,
        )
        with progress("Sweeping") as report:
            written = client.dump_sweep(
                rows,
                listed,
                Vectors({name: held[name] for name in names}) if held else names,
                out,
                alphas=strengths,
                layers=chosen,
                op=op,
                scale=scale,
                positions=positions,
                values=numbers,
                logprobs=logprobs,
                skip_too_long=skip_too_long,
                labels=labels,
                progress=report,
            )
    typer.echo(f"Wrote {(len(rows) - len(written.manifest.skipped)) * (grid + 1):,} scores to {out}")
