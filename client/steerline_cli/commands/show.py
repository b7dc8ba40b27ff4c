"""`steerline show`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from steerline_cli.commands.circuit import print_circuit
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError

if TYPE_CHECKING:
    from steerline_data.circuits.circuit import Circuit
    from steerline_data.tuned.record import Tuned

_MOST_EFFECTS = 40


def show(
    path: Annotated[
        Path, Argument(metavar="DIR", help="A folder of results, of tune or of circuit, or a .parquet of results.")
    ],
    by: Annotated[list[str] | None, Option(metavar="COL", help="Group by this column too. May be repeated.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw it, as .png, .svg or .pdf.")] = None,
    every_row: Annotated[
        bool, Option("--all", help=f"Print every row, and not the {_MOST_EFFECTS} largest effects.")
    ] = False,
    partial: Annotated[bool, Option("--partial", help="Take the rows that an unfinished folder has.")] = False,
) -> None:
    """Summarise results: each case, point, head or layer, with its 95% interval."""
    from steerline_cli.output.summary import print_summary
    from steerline_data.circuits import folder as circuit_folder
    from steerline_data.store.results import load
    from steerline_data.store.single_file import load_file
    from steerline_data.summaries.summary import summarise
    from steerline_data.tuned.description import is_tuned_folder

    is_circuit = (path / circuit_folder.DESCRIPTION).exists()
    if is_circuit or is_tuned_folder(path):
        if by or every_row or partial:
            made_by = "circuit" if is_circuit else "tune"
            raise SteerlineError(f"--by, --all and --partial do not go with a folder of `{made_by}`")
        finding = _print_circuit(path) if is_circuit else _print_tuned(path)
        if plot:
            finding.plot(plot)
            echo(f"Wrote {plot}")
        return
    results = load_file(path) if path.is_file() else load(path, partial=partial)
    summary = summarise(results.scan(), by)
    print_summary(summary, results.manifest, most_effects=None if every_row else _MOST_EFFECTS)
    if plot:
        from steerline_data.summaries.plot import plot_summary

        plot_summary(summary, plot)
        echo(f"Wrote {plot}")


def _print_circuit(folder: Path) -> "Circuit":
    from steerline_data.circuits.circuit import Circuit

    circuit = Circuit.load(folder)
    print_circuit(circuit)
    return circuit


def _print_tuned(folder: Path) -> "Tuned":
    from steerline_data.tuned.record import Tuned

    tuned = Tuned.load(folder)
    echo(str(tuned))
    return tuned
