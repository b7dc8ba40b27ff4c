"""A file of cases: each row has a `case`, which is its name, and its `steers`."""

from pathlib import Path

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.formats.cells import check_characters, is_blank, is_text_or_integer, list_cell
from steerline_data.readers.formats.tables import read_table
from steerline_data.steer import Steer, steer_from_fields

_HINT = '; each line is {"case": NAME, "steers": [...]}'
_OPS_WITH_A_DOSE = (None, "add", "clamp")  # without an op, a steer adds


def read_cases(path: Path, encoding: str | None = None) -> dict[str, list[Steer]]:
    """Returns each case's steers by its name, in the order of the file."""
    table = read_table([path], ["case", "steers"], encoding)
    names = table.column("case", _HINT)
    steer_cells = table.column("steers", _HINT)
    cases: dict[str, list[Steer]] = {}
    for index, name in enumerate(names):
        with error_context(table.where(index)):
            if is_blank(name) or not is_text_or_integer(name):
                raise SteerlineError(f"a case needs a name{_HINT}")
            if str(name) in cases:
                raise SteerlineError(f"an earlier case is named {name!r:.80} too")
            check_characters(name)
            cases[str(name)] = _read_steers(steer_cells[index])
    return cases


def _read_steers(cell: object) -> list[Steer]:
    if cell == []:  # only this means a case without steers; a blank or missing cell is refused
        return []
    steers = list_cell(cell, "steers")
    if not isinstance(steers, list) or not steers:
        raise SteerlineError(f"steers must be a list of steers, not {cell!r:.60}")
    check_characters(steers)
    return [steer_from_fields(_without_nulls(steer)) for steer in steers]


def _without_nulls(fields: object) -> object:
    """Drops the fields that are null, since a table's columns give every steer the fields of all.

    A null dose stays, to be refused: pandas writes NaN as null.
    """
    if not isinstance(fields, dict):
        return fields
    kept = {}
    for name, value in fields.items():
        is_dose = name == "alpha" and fields.get("op") in _OPS_WITH_A_DOSE
        if value is not None or is_dose:
            kept[name] = _without_nulls(value)
    return kept
