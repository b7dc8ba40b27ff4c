"""`steerline score`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from steerline_cli import options, prompts
from steerline_cli.progress import progress
from steerline_data.errors import SteerlineError

if TYPE_CHECKING:
    import polars as pl


def score(
    files: prompts.PromptFiles,
    choices: options.Choices = "",
    values: options.Values = "",
    vectors: options.VectorFiles = None,
    steer: options.Steers = None,
    out: Annotated[Path | None, Option(metavar="FILE.parquet", help="Write the scores instead of printing.")] = None,
    skip_too_long: options.SkipTooLong = False,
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
    """Give the probability of each choice after each prompt, steered or not."""
    from steerline_cli.single_file import write_single_file
    from steerline_data.prompt_files import split_row

    rows, labels = prompts.read(files, encoding, text_column, id_column, keep, chat, prefill, scored=True)
    listed, numbers = split_row(choices), options.parse_numbers(values, "--values")
    steers, held = options.parse_steers(steer), options.load_vectors(vectors)
    if held and not steers:
        raise SteerlineError("--vectors alone steers nothing; add a --steer")
    with write_single_file(out, files) as folder, options.open_model(model, server, dtype, engine, device) as client:
        if show_tokens:
            prompts.show(client, rows[0], [one.positions for one in steers] or ["last"], listed)
        with progress("Scoring") as report:
            results = client.dump_scores(
                rows,
                listed,
                folder,
                values=numbers,
                steers=steers,
                vectors=held,
                skip_too_long=skip_too_long,
                labels=labels,
                progress=report,
            )
        if out is None:
            _print(results.scan().collect())
    if out is not None:
        typer.echo(f"Wrote {len(rows) - len(results.manifest.skipped):,} scores to {out}")


def _print(scores: "pl.DataFrame") -> None:
    import polars as pl

    plain = {"tbl_hide_dataframe_shape": True, "tbl_hide_column_data_types": True, "tbl_formatting": "NOTHING"}
    whole = {"tbl_rows": -1, "tbl_cols": -1, "tbl_width_chars": -1, "fmt_table_cell_list_len": -1}
    with pl.Config(**plain, **whole, fmt_str_lengths=1000, float_precision=4):  # type: ignore[arg-type]
        typer.echo(scores.drop("logprobs"))
