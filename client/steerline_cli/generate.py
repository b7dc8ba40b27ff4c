"""`steerline generate`"""

import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from steerline_cli import options, prompts
from steerline_cli.progress import progress
from steerline_data.errors import SteerlineError, about

if TYPE_CHECKING:
    import pyarrow as pa

    import steerline as sl

_AT_ONCE = 64


def generate(
    files: prompts.PromptFiles,
    vectors: options.VectorFiles = None,
    steer: options.Steers = None,
    monitor: Annotated[
        list[str] | None,
        Option(
            metavar="JSON", help='Such as \'{"vector": "v", "layer": 12, "above": 30}\'. The first colours the text.'
        ),
    ] = None,
    compare: Annotated[bool, Option("--compare", help="Show plain and steered output side by side.")] = False,
    max_tokens: Annotated[int, Option(help="The most tokens to add to each prompt.")] = 16,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens that hold this much.")] = 1.0,
    top_k: Annotated[int, Option(help="Sample from this many of the likeliest tokens. 0 means all.")] = 0,
    seed: Annotated[int | None, Option(help="Row N is sampled with this seed plus N.")] = None,
    stop: Annotated[list[str] | None, Option(help="A string that ends the text. May be repeated.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE.parquet", help="Write the texts instead of printing.")] = None,
    model: options.Model = None,
    server: options.Server = None,
    dtype: options.Dtype = None,
    engine: options.Engine = None,
    device: options.Device = None,
    encoding: prompts.Encoding = None,
    text_column: prompts.TextColumn = None,
    id_column: prompts.IdColumn = None,
    keep: prompts.Keep = "",
    chat: prompts.Chat = False,
    prefill: prompts.Prefill = "",
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Continue each prompt under steers, watched by monitors."""
    from steerline.fields import generate_fields
    from steerline.job import input_hash
    from steerline_cli.single_file import check_out
    from steerline_cli.token_view import show_streams
    from steerline_data.generating import Monitor, Sampling
    from steerline_data.labels import label_table, with_labels
    from steerline_data.store import Manifest, table_file
    from steerline_data.vectors import combined_hash

    rows, labels = prompts.read(files, encoding, text_column, id_column, keep, chat, prefill)
    sampling = Sampling(max_tokens, temperature, top_p, top_k, seed, stop or ())
    steers, held = options.parse_steers(steer), options.load_vectors(vectors)
    with about("--monitor"):
        monitors = [Monitor.from_json(text) for text in monitor or ()]
    if held and not steers and not monitors:
        raise SteerlineError("--vectors alone does nothing; add a --steer or a --monitor")
    if compare and (out or not steers):
        raise SteerlineError("--compare needs a --steer, and prints: leave --out out")
    if compare and seed is None:  # else the two sides would differ by chance, whatever the steer does
        seed = random.getrandbits(32)
    kept = label_table(labels, len(rows))
    if out:
        check_out(out, ".parquet", *files)
        with_labels(_table([], [], bool(monitors)), kept)  # refuses a clash of names before the work
    with options.open_model(model, server, dtype, engine, device) as client:

        def stream(row: int, applied: Sequence["sl.Steer"] = steers) -> Iterator["sl.Token"]:
            asked: dict[str, Any] = vars(sampling) | {"seed": None if seed is None else seed + row}
            with about(f"id {rows[row].id!r}"):
                yield from client.generate(rows[row], steers=applied, monitors=monitors, vectors=held, **asked)

        if show_tokens:
            prompts.show(client, rows[0], [one.positions for one in steers] or ["last"])
        if out is None:
            for row, prompt in enumerate(rows):
                streams = {"plain": stream(row, ()), "steered": stream(row)} if compare else {"": stream(row)}
                show_streams(prompt, streams, monitors, {index for index, one in enumerate(steers) if one.when})
            return
        info = client.info()
        prompts.refuse_too_long(client, rows)
        manifest = Manifest(
            kind="generate",
            model=info.model,
            revision=info.revision,
            dtype=info.dtype,
            request=generate_fields(info, sampling, steers, monitors),
            input_hash=input_hash(rows, kept, info.layers),
            vectors_hash=combined_hash(info.vectors_hash, held.hash if held else ""),
            rows=len(rows),
        )
        with table_file(out, manifest) as writer:
            writer.write(with_labels(_table(rows, _all(stream, len(rows)), bool(monitors)), kept))
    typer.echo(f"Wrote {len(rows):,} texts to {out}")


def _all(stream: Callable[[int], Iterator["sl.Token"]], count: int) -> list[list["sl.Token"]]:
    pool, done = ThreadPoolExecutor(_AT_ONCE), []
    try:
        with progress("Generating") as report:
            for tokens in pool.map(lambda row: list(stream(row)), range(count)):
                done.append(tokens)
                report(len(done), count)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return done


def _table(rows: Sequence["sl.Prompt"], generated: list[list["sl.Token"]], monitored: bool) -> "pa.Table":
    import pyarrow as pa

    from steerline_data import schemas

    records = [
        {
            "row": row,
            "id": rows[row].id,
            "text": "".join(token.text for token in tokens),
            "token_ids": [token.token_id for token in tokens if token.token_id is not None],
            "finish_reason": tokens[-1].finish_reason,
            "readings": [token.readings for token in tokens],
        }
        for row, tokens in enumerate(generated)
    ]
    return pa.Table.from_pylist(records, schemas.GENERATE.append(schemas.READINGS) if monitored else schemas.GENERATE)
