"""A file of cases: each row has a `case`, which is its name, and its `steers`, or a `system` prompt, or both."""

from pathlib import Path

from steerline_data.cases import CaseFields
from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.formats.cells import check_characters, is_blank, is_text_or_integer, list_cell
from steerline_data.readers.formats.tables import read_table
from steerline_data.steer import Steer, steer_from_fields

_HINT = '; each line is {"case": NAME, "steers": [...]}'
_OPS_WITH_A_DOSE = (None, "add", "clamp")  # without an op, a steer adds


def read_presets(path: Path, encoding: str | None = None) -> dict[str, list[Steer]]:
    """Returns each case's steers by its name, for a server's presets. Refuses a system prompt."""
    presets = {}
    for name, case in read_cases(path, encoding).items():
        if not isinstance(case, list):
            raise SteerlineError(f"{path}: preset {name!r} cannot have a system prompt; send that with each request")
        presets[name] = case
    return presets


def read_cases(path: Path, encoding: str | None = None) -> dict[str, list[Steer] | CaseFields]:
    """Returns each case by its name, in the order of the file: its steers or, if it has a system prompt, its fields."""
    table = read_table([path], ["case", "steers"], encoding)
    names = table.column("case", _HINT)
    blanks = [None] * len(names)
    systems = table.column("system") if "system" in table.columns else blanks
    only_prompted = "system" in table.columns and "steers" not in table.columns
    steer_cells = blanks if only_prompted else table.column("steers", _HINT)
    cases: dict[str, list[Steer] | CaseFields] = {}
    for index, name in enumerate(names):
        with error_context(table.where(index)):
            if is_blank(name) or not is_text_or_integer(name):
                raise SteerlineError(f"a case needs a name{_HINT}")
            if str(name) in cases:
                raise SteerlineError(f"an earlier case is named {name!r:.80} too")
            check_characters(name)
            cases[str(name)] = _read_case(systems[index], steer_cells[index], table.untyped)
    return cases


def _read_case(system: object, steers: object, untyped: bool) -> list[Steer] | CaseFields:
    """In a format that has only text, a blank cell is no system prompt. In JSON, "" is an empty one."""
    if system is None or (untyped and is_blank(system)):
        return _read_steers(steers)
    if not isinstance(system, str):
        raise SteerlineError(f"system must be a string, not {system!r:.60}")
    check_characters(system)
    return {"system": system, "steers": [] if is_blank(steers) else _read_steers(steers)}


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
