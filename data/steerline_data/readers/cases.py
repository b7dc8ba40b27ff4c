"""A file of cases: each row has a `case`, which is its name, and its `steers`."""

from pathlib import Path

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.formats.cells import check_characters, is_blank, list_cell
from steerline_data.readers.formats.tables import read_table
from steerline_data.steer import Steer, steer_from_fields


def read_cases(path: Path, encoding: str | None = None) -> dict[str, list[Steer]]:
    table = read_table([path], ["case", "steers"], encoding, None)
    hint = '; each line is {"case": NAME, "steers": [...]}'
    cases: dict[str, list[Steer]] = {}
    for index, (name, cell) in enumerate(zip(table.column("case", hint), table.column("steers", hint), strict=True)):
        with error_context(table.where(index)):
            if is_blank(name) or type(name) not in (str, int):
                raise SteerlineError(f"a case needs a name{hint}")
            if str(name) in cases:
                raise SteerlineError(f"an earlier case is named {name!r:.80} too")
            steers = list_cell(cell, "steers")
            if not isinstance(steers, list) or (cell != [] and not steers):
                raise SteerlineError(f"steers must be a list of steers, not {cell!r:.60}")
            check_characters([name, steers])
            cases[str(name)] = [steer_from_fields(_without_nulls(steer)) for steer in steers]
    return cases


def _without_nulls(given: object) -> object:
    """A table's columns give every steer the fields of all. A null dose stays, to be refused: pandas writes NaN so."""
    if not isinstance(given, dict):
        return given
    dosed = given.get("op") in (None, "add", "clamp")
    return {
        key: _without_nulls(value) for key, value in given.items() if value is not None or (dosed and key == "alpha")
    }
