"""`steerline show`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError

_MOST_EFFECTS = 40


def show(
    path: Annotated[Path, Argument(metavar="DIR", help="A folder of results or of tune, or a .parquet of results.")],
    by: Annotated[list[str] | None, Option(metavar="COL", help="Group by this column too. May be repeated.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw it, as .png, .svg or .pdf.")] = None,
    every_row: Annotated[
        bool, Option("--all", help=f"Print every row, and not the {_MOST_EFFECTS} largest effects.")
    ] = False,
    partial: Annotated[bool, Option("--partial", help="Take the rows that an unfinished folder has.")] = False,
) -> None:
    """Summarise results: each case, cell or layer, with its 95% interval."""
    from steerline_cli.output.summary import print_summary
    from steerline_data.store.results import load
    from steerline_data.store.single_file import load_file
    from steerline_data.summaries.summary import summarise
    from steerline_data.tuned.description import is_tuned_folder

    if is_tuned_folder(path):
        if by or every_row or partial:
            raise SteerlineError("--by, --all and --partial do not go with a folder of `tune`")
        _show_tuned(path, plot)
        return
    results = load_file(path) if path.is_file() else load(path, partial=partial)
    summary = summarise(results.scan(), by)
    print_summary(summary, results.manifest, most_effects=None if every_row else _MOST_EFFECTS)
    if plot:
        from steerline_data.summaries.plot import plot_summary

        plot_summary(summary, plot)
        echo(f"Wrote {plot}")


def _show_tuned(folder: Path, plot: Path | None) -> None:
    from steerline_data.tuned.record import Tuned

    tuned = Tuned.load(folder)
    echo(str(tuned))
    if plot:
        tuned.plot(plot)
        echo(f"Wrote {plot}")
