"""`steerline dump`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from steerline_cli import options, prompts
from steerline_cli.progress import progress
from steerline_data.errors import SteerlineError

if TYPE_CHECKING:
    import steerline as sl


def dump(
    files: prompts.PromptFiles,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder to write. The same command resumes it.")] = None,
    server_out: Annotated[str | None, Option(metavar="NAME", help="Write under the server's --data-dir.")] = None,
    layers: prompts.Layers = "all",
    positions: prompts.ReadPositions = None,
    pool: prompts.Pool = None,
    window: Annotated[int | None, Option(help="Cut long documents into pieces of this many tokens.")] = None,
    limit_tokens: Annotated[
        int | None, Option(min=1, help="Stop after the prompt that brings the total to this many tokens.")
    ] = None,
    vectors: options.VectorFiles = None,
    steer: options.Steers = None,
    project: Annotated[
        list[str] | None, Option(metavar="NAME", help="Write projections on this vector, not states. May be repeated.")
    ] = None,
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
    """Write hidden states to Parquet."""
    from steerline_data.reading import Reading

    if (out is None) == (server_out is None):
        raise SteerlineError("give either --out DIR or --server-out NAME")
    if server_out is not None and not server:
        raise SteerlineError("--server-out goes with --server")
    rows, labels = prompts.read(files, encoding, text_column, id_column, keep, chat, prefill)
    reading = Reading(layers, positions, pool, project or (), window)
    steers, held = options.parse_steers(steer), options.load_vectors(vectors)
    if held and not steers and not project:
        raise SteerlineError("--vectors alone does nothing; add a --steer or --project")
    with options.open_model(model, server, dtype, engine, device, ray, ray_workers) as client:
        if show_tokens:
            prompts.show(client, rows[0], [reading.where], window=window, pooled=bool(pool))
        if limit_tokens:
            count = _prompts_within(client, rows, limit_tokens, window)
            typer.echo(f"--limit-tokens keeps the first {count:,} of {len(rows):,} prompts", err=True)
            rows, labels = rows[:count], {name: column[:count] for name, column in labels.items()}
        with progress("Dumping") as report:
            asked: dict[str, Any] = vars(reading) | {"steers": steers, "vectors": held, "labels": labels}
            asked |= {"skip_too_long": skip_too_long, "progress": report}
            if out is None:
                client.dump_on_server(rows, str(server_out), **asked)
                skipped = ", less any skipped," * skip_too_long
            else:
                skipped = (
                    f", less {count:,} skipped,"
                    if (count := len(client.dump(rows, out, **asked).manifest.skipped))
                    else ""
                )
    typer.echo(f"Wrote the states of {len(rows):,} prompts{skipped} to {out or f'{server_out} on the server'}")


def _prompts_within(client: "sl.Client", rows: list["sl.Prompt"], limit: int, window: int | None) -> int:
    total = 0
    for start in range(0, len(rows), 256):
        for index, tokens in enumerate(client.tokenize(rows[start : start + 256], window=window), start):
            total += 0 if tokens.too_long else tokens.count
            if total >= limit:
                return index + 1
    return len(rows)
