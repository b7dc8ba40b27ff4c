"""A file of cases: each row has a `case`, which is its name, and its `steers`, or a `system` prompt, or both.

Where the cases are a server's presets, a row may have `monitors` in place of a system prompt.
"""

import difflib
from pathlib import Path
from typing import NamedTuple

from steerline_data.cases import CaseFields, Preset
from steerline_data.errors import SteerlineError, error_context
from steerline_data.generating import Monitor, monitor_from_fields
from steerline_data.readers.formats.cells import check_characters, is_blank, is_text_or_integer, list_cell
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.tables import read_table
from steerline_data.steer import Steer, steer_from_fields

_COLUMNS = ["case", "steers"]
_ALIKE = 0.8  # by difflib's ratio: a letter or two apart
_HINT = '; each line is {"case": NAME, "steers": [...]}'
_OPS_WITH_A_DOSE = (None, "add", "clamp")  # without an op, a steer adds


class _CaseRow(NamedTuple):
    steers: list[Steer]
    system: str | None
    monitors: list[Monitor]


def read_presets(path: Path, encoding: str | None = None) -> dict[str, Preset]:
    """Returns each of a server's presets by its name. Refuses a system prompt."""
    table = read_table([path], _COLUMNS, encoding)
    # Other columns are notes, but a misspelling of this one would leave a preset unwatched.
    others = [column for column in table.columns if column != "monitors"]
    if alike := difflib.get_close_matches("monitors", others, cutoff=_ALIKE):
        raise SteerlineError(f'{path} has a column {alike[0]!r}; a preset has "monitors", which is a list')
    presets = {}
    for name, row in _read_rows(table).items():
        if row.system is not None:
            raise SteerlineError(f"{path}: preset {name!r} cannot have a system prompt; send that with each request")
        presets[name] = Preset(row.steers, row.monitors)
    return presets


def read_cases(path: Path, encoding: str | None = None) -> dict[str, list[Steer] | CaseFields]:
    """Returns each case by its name, in the order of the file: its steers or, if it has a system prompt, its fields."""
    cases: dict[str, list[Steer] | CaseFields] = {}
    for name, row in _read_rows(read_table([path], _COLUMNS, encoding)).items():
        if row.monitors:
            raise SteerlineError(
                f"{path}: case {name!r} has monitors, which only `steerline serve --presets` takes from a file; take "
                "them out, and to watch generations under every case, give them as --monitor or monitors="
            )
        cases[name] = row.steers if row.system is None else {"system": row.system, "steers": row.steers}
    return cases


def _read_rows(table: UserTable) -> dict[str, _CaseRow]:
    names = table.column("case", _HINT)
    blanks = [None] * len(names)
    systems = table.column("system") if "system" in table.columns else blanks
    monitor_cells = table.column("monitors") if "monitors" in table.columns else blanks
    has_only_other_fields = "steers" not in table.columns and ("system" in table.columns or "monitors" in table.columns)
    steer_cells = blanks if has_only_other_fields else table.column("steers", _HINT)
    rows: dict[str, _CaseRow] = {}
    for index, name in enumerate(names):
        with error_context(table.where(index)):
            if is_blank(name) or not is_text_or_integer(name):
                raise SteerlineError(f"a case needs a name{_HINT}")
            if str(name) in rows:
                raise SteerlineError(f"an earlier case is named {name!r:.80} too")
            check_characters(name)
            system = _read_system(systems[index], table.untyped)
            monitors = _read_monitors(monitor_cells[index])
            may_lack_steers = system is not None or bool(monitors)
            steers = []
            if not (may_lack_steers and is_blank(steer_cells[index])):
                steers = _read_steers(steer_cells[index])
            rows[str(name)] = _CaseRow(steers, system, monitors)
    return rows


def _read_system(cell: object, untyped: bool) -> str | None:
    """In a format that has only text, a blank cell is no system prompt. In JSON, "" is an empty one."""
    if cell is None or (untyped and is_blank(cell)):
        return None
    if not isinstance(cell, str):
        raise SteerlineError(f"system must be a string, not {cell!r:.60}")
    check_characters(cell)
    return cell


def _read_monitors(cell: object) -> list[Monitor]:
    given = list_cell(cell, "monitors")
    if not isinstance(given, list):
        raise SteerlineError(f"monitors must be a list of monitors, not {cell!r:.60}")
    check_characters(given)
    monitors = []
    for index, fields in enumerate(given):
        with error_context(f"monitor {index}"):
            monitor = monitor_from_fields(_without_nulls(fields))
            if not monitor.can_trip and ("above" in fields or "below" in fields):
                raise SteerlineError(
                    "its threshold is null, which is how pandas writes NaN, so it would never trip; give a number or, "
                    "for readings alone, write the monitor in JSON without `above` and `below`"
                )
            monitors.append(monitor)
    return monitors


def _read_steers(cell: object) -> list[Steer]:
    if cell == []:  # only this means a case without steers; a blank or missing cell is refused
        return []
    steers = list_cell(cell, "steers")
    if not isinstance(steers, list) or not steers:
        raise SteerlineError(f"steers must be a list of steers, not {cell!r:.60}")
    check_characters(steers)
    return [steer_from_fields(_without_nulls(steer)) for steer in steers]


def _without_nulls(fields: object) -> object:
    """Drops the fields that are null, since a table's columns give every steer or monitor the fields of all.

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
