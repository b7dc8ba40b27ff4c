"""`steerline show`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerline_cli.output.terminal import echo, echo_table
from steerline_data.errors import SteerlineError
from steerline_data.overviews.overview import MOST_ROWS
from steerline_data.table_text import drop_null_columns


def show(
    path: Annotated[
        Path,
        Argument(metavar="DIR", help="A folder of results, tune, circuit or study, or a .parquet of results."),
    ],
    by: Annotated[list[str] | None, Option(metavar="COL", help="Group by this column too. May be repeated.")] = None,
    contrast: Annotated[
        str | None,
        Option(metavar="COL", help="For a loss: how far each case favours the texts where this kept column is true."),
    ] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw it, as .png, .svg or .pdf.")] = None,
    every_row: Annotated[
        bool, Option("--all", help=f"Print every row, and not the {MOST_ROWS} largest effects.")
    ] = False,
    rows: Annotated[bool, Option("--rows", help="Print the table's own rows, in place of their summary.")] = False,
    partial: Annotated[bool, Option("--partial", help="Take the rows that an unfinished folder has.")] = False,
) -> None:
    """Summarise results: each case, point, head or layer, with its 95% interval."""
    from steerline.overviews import overview_of_path
    from steerline.stored import stored_kind

    kind = stored_kind(path)
    is_a_finding = kind in ("tuned", "circuit", "study")
    if is_a_finding and (by or contrast is not None or every_row or partial):
        made_by = "tune" if kind == "tuned" else kind
        raise SteerlineError(f"--by, --contrast, --all and --partial do not go with a folder of `{made_by}`")
    most_rows = None if every_row or is_a_finding else MOST_ROWS
    if rows:
        if is_a_finding or by or contrast is not None or plot:
            raise SteerlineError("--rows goes with a table of results, and without --by, --contrast or --plot")
        _print_rows(path, partial, most_rows)
        return
    overview = overview_of_path(path, by, contrast, partial, most_rows, cuts_only_ranked=True)
    echo(str(overview))
    if overview.rows_left_out:
        echo("--all prints every row.")
    if plot:
        overview.plot(plot)
        echo(f"Wrote {plot}")


def _print_rows(path: Path, partial: bool, most_rows: int | None) -> None:
    from steerline_data.store.results import load
    from steerline_data.store.single_file import load_file

    results = load_file(path) if path.is_file() else load(path, partial=partial)
    if most_rows is None:
        echo_table(drop_null_columns(results.scan().collect()))
        return
    first = results.scan().head(most_rows + 1).collect()  # the last shows whether there are more
    echo_table(drop_null_columns(first.head(most_rows)))
    if len(first) > most_rows:
        echo(f"These are the first {most_rows} rows; --all prints every row.")
