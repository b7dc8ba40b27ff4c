"""`steerline vectors evaluate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from steerline_cli.output.terminal import echo, echo_table

if TYPE_CHECKING:
    import polars as pl


def evaluate(
    probe: Annotated[Path, Argument(metavar="PROBE", help="A file that `vectors fit` or `vectors extract` wrote.")],
    dumps: Annotated[
        list[Path], Argument(metavar="DUMP...", help="Folders of other states, whose target was kept with --keep.")
    ],
    target: Annotated[str, Option(metavar="COL", help="Two labels or, for a ridge probe of numbers, numbers.")],
    positive: Annotated[
        str | None, Option(help="The label of the probe's positive side. Default: the one that it was fitted with.")
    ] = None,
    group_column: Annotated[
        str | None, Option(help="Rows that share this column's value count as one in the intervals.")
    ] = None,
    name: Annotated[str | None, Option(help="The vector to take from a file of several.")] = None,
    any_model: Annotated[
        bool, Option("--any-model", help="Take dumps of another model than the probe's, such as its fine-tune.")
    ] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the scores, as .png, .svg or .pdf.")] = None,
) -> None:
    """Score a fitted probe on other dumps, under its own threshold."""
    import steerline as sl
    from steerline_data.summaries.plot import check_picture_path

    if plot:
        check_picture_path(plot)
    fitted = sl.Fitted.load(probe, name=name)
    if any_model:
        fitted = fitted.for_any_model()
    sets = {set_name: sl.load(dump) for set_name, dump in zip(_set_names(dumps), dumps, strict=True)}
    scores = fitted.evaluate(sets, target, positive=positive, groups=group_column)
    for rows in scores.partition_by("set"):
        _print_set(rows)
    echo("Brackets hold 95% intervals.")
    if fitted.record:
        echo("`held out` is the probe's score under cross-validation, on the set that it was fitted to.")
    if plot:
        sl.plot(scores, plot)
        echo(f"Wrote {plot}")


def _set_names(dumps: list[Path]) -> list[str]:
    """Returns the folders' own names or, unless each has one that no other has, their paths."""
    names = [dump.name for dump in dumps]
    if all(names) and len(set(names)) == len(names):
        return names
    return [str(dump) for dump in dumps]


def _print_set(rows: "pl.DataFrame") -> None:
    """Prints one set's scores, each beside its interval and the held-out one."""
    import polars as pl

    from steerline.probing.picture import MEASURES, measures_in

    first = rows.row(0, named=True)
    heading = f"{first['set']}: {first['states']:,} states"
    if first["positive"] is not None:
        heading += f", with {first['positive']!r} as the positive side"
    echo(heading, bold=True)

    columns = [rows[name] for name in ("layer", "head") if name in rows.columns]
    for measure in measures_in(rows):
        estimates = rows.select(measure, f"{measure}_low", f"{measure}_high").rows()
        columns.append(pl.Series(MEASURES[measure], [_with_interval(*estimate) for estimate in estimates]))
        held_out = rows[f"held_out_{measure}"]
        if held_out.is_not_null().any():
            columns.append(_rounded(held_out).alias(f"held out ({MEASURES[measure].split()[-1]})"))
    if "predicted_positive" in rows.columns:
        columns.append(_rounded(rows["predicted_positive"]).alias("predicted positive"))
    echo_table(pl.DataFrame(columns))
    echo("")


def _with_interval(value: float, low: float | None, high: float | None) -> str:
    return f"{value:.3f}" if low is None else f"{value:.3f} [{low:.3f}, {high:.3f}]"


def _rounded(column: "pl.Series") -> "pl.Series":
    import polars as pl

    return pl.Series(["-" if value is None else f"{value:.3f}" for value in column])
