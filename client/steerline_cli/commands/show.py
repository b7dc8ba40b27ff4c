"""`steerline show`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from steerline_cli.output.terminal import echo, echo_table

if TYPE_CHECKING:
    import polars as pl

_MOST_ROWS = 40
_POOR_FIT = 0.5


def show(
    results: Annotated[
        Path, Argument(metavar="DIR", help="A folder of results, or the .parquet of score or generate.")
    ],
    by: Annotated[list[str] | None, Option(metavar="COL", help="Group by this column too. May be repeated.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw it, as .png, .svg or .pdf.")] = None,
    every_row: Annotated[
        bool, Option("--all", help=f"Print every row, and not the {_MOST_ROWS} largest effects.")
    ] = False,
    partial: Annotated[bool, Option("--partial", help="Take the rows that an unfinished folder has.")] = False,
) -> None:
    """Summarise results: each case, cell or layer, with its 95% interval."""
    import polars as pl

    from steerline_data.store.results import load
    from steerline_data.store.single_file import load_file
    from steerline_data.summaries.summary import summarise

    found = load_file(results) if results.is_file() else load(results, partial=partial)
    summary = summarise(found.scan(), by)
    manifest, table = found.manifest, summary.table
    echo(
        f"A {manifest.kind} of {manifest.rows - len(manifest.skipped):,} prompts on {manifest.model} ({manifest.dtype})"
    )
    if "measure" in table.columns:
        echo(f"The measure is the {table['measure'][0].replace('expected', 'expected value')}.")
    if "variance_explained" in table.columns and not summary.by:
        _say_variance_explained(table["variance_explained"][0])
        table = table.drop("variance_explained")
    noise_note = None
    if "within_noise" in table.columns:
        noise_note = _noise_note(table, manifest.dtype)
        table = _with_noise_in_words(table)
    table = table.drop("measure", *(column.name for column in table if column.is_null().all()), strict=False)
    if "case" in table.columns:  # which says all that the others do
        table = table.drop({"vector", "site", "layer", "op", "alpha"} - set(summary.by), strict=False)
        table = table.with_columns(pl.col("case").fill_null("(baseline)"))
    if "effect" in table.columns and len(table) > _MOST_ROWS and not every_row:
        echo(f"The {_MOST_ROWS} largest effects of {len(table):,}; --all prints every row.")
        table = table.sort(pl.col("effect").abs(), descending=True, nulls_last=True).head(_MOST_ROWS)
    echo_table(table)
    if noise_note:
        echo(noise_note)
    if plot:
        from steerline_data.summaries.plot import plot_summary

        plot_summary(summary, plot)
        echo(f"Wrote {plot}")


def _say_variance_explained(share: float | None) -> None:
    if share is None:
        return
    echo(f"The SAE explains {share:.1%} of the states' variance.")
    if share < _POOR_FIT:
        echo("That is little: was it trained on another model, site or layer, or on very different text?")


def _noise_note(table: "pl.DataFrame", dtype: str) -> str | None:
    counts = []
    for column, name in (("within_noise", "effects"), ("kl_within_noise", "KLs")):
        if column in table.columns and table[column].any():
            counts.append(f"{table[column].sum()} of the {name}")
    if not counts:
        return None
    return f"Rounding in {dtype} alone could give {' and '.join(counts)}; --dtype float32 tells them from noise."


def _with_noise_in_words(table: "pl.DataFrame") -> "pl.DataFrame":
    """Makes `within_noise` name which of a row's figures are, as in "effect, kl"."""
    import polars as pl

    names = [pl.when("within_noise").then(pl.lit("effect"))]
    if "kl_within_noise" in table.columns:
        names.append(pl.when("kl_within_noise").then(pl.lit("kl")))
    in_words = pl.concat_str(names, separator=", ", ignore_nulls=True)
    marks = table.select(within_noise=in_words)
    return table.drop("within_noise", "kl_within_noise", strict=False).hstack(marks)
