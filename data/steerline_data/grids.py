"""Tables that people save from a spreadsheet: finding the header, and reading the cells as text."""

import csv
import io
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from steerline_data.errors import SteerlineError

Placed = Iterator[tuple[str, Any]]  # where a record stands in its file, and the record
_TITLE_LINES = 30


def column_name(name: str) -> str:
    return name.strip().lower()


def header_of(names: Iterable[str]) -> list[str]:
    header = [column_name(name) for name in names]
    if len(set(header)) < len(header):
        raise SteerlineError(f"two columns are named {max(header, key=header.count)!r}")
    return header


def delimited(text: str, path: Path, expected: Collection[str]) -> Placed:
    lines = io.StringIO(text).readlines()
    start = _find_header([re.split(r'[,;\t"]', line) for line in lines[:_TITLE_LINES]], expected, path)
    if start is None:
        start = next((index for index, line in enumerate(lines) if line.strip(",;\t \n")), 0)
    # The header alone decides the delimiter: prose in the cells is full of commas and semicolons.
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key="".join(lines[start : start + 1]).count)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(lines[start:], delimiter=delimiter, strict=True)

    def rows() -> Placed:
        line = start + 1
        try:
            for cells in reader:
                yield f"line {line}", cells
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise SteerlineError(f"line {line} has unbalanced double quotes ({error})") from None

    return _records(rows(), f"; a cell that holds {delimiter!r} needs double quotes")


def workbook(path: Path, expected: Collection[str]) -> Placed:
    """The one sheet that has an expected column."""
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles, which we do not use
        try:
            sheets = {}
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs record too few rows
                sheets[sheet.title] = [[_shown(cell) for cell in row] for row in sheet.iter_rows()]
        except Exception as error:  # it raises whatever its zip and XML readers do
            raise SteerlineError(f"not an Excel workbook ({error}); save it as .xlsx, without a password") from None
    filled = {title: rows for title, rows in sheets.items() if any(map(_filled, rows))}
    starts = {title: _find_header(rows[:_TITLE_LINES], expected, path) for title, rows in filled.items()}
    titles = [title for title, start in starts.items() if start is not None] or list(filled)[:1]
    if len(titles) > 1:
        raise SteerlineError(f"the sheets {titles[0]!r} and {titles[1]!r} both hold such a table; keep one in the file")
    for title in titles:
        rows, width = filled[title], max(map(len, filled[title]))
        padded = ((f"row {number}", row + [""] * (width - len(row))) for number, row in enumerate(rows, 1))
        yield from _records(islice(padded, starts[title], None))


class FormulaError(str):
    """What a cell shows in place of a value, such as #NAME?."""


def _shown(cell: Any) -> str:
    """What saving the sheet as CSV would give, with a number's every digit."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return FormulaError(value)
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and float(value).is_integer():
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(rows: Sequence[Sequence[str]], expected: Collection[str], path: Path) -> int | None:
    """The first row with an expected name. Rows above it are a title, which is never dropped without a word."""
    for index, cells in enumerate(rows):
        if any(column_name(cell) in expected for cell in cells):
            if title := [cell.strip() for cell in chain(*rows[:index]) if cell.strip()]:
                warnings.warn(
                    f"{path}: the header is row {index + 1}; skipping {title[0]!r:.40} above it", stacklevel=1
                )
            return index
    return None


def _records(rows: Placed, advice: str = "") -> Placed:
    header: list[str] = []
    for place, cells in rows:
        if not _filled(cells):
            continue
        if not header:
            header = header_of(cell if cell.strip() else f"column {at}" for at, cell in enumerate(cells, 1))
        elif len(cells) != len(header):
            raise SteerlineError(f"{place} has {len(cells)} cells and the header has {len(header)}{advice}")
        elif len(header) > 1 and all(column_name(cell) in (name, "") for cell, name in zip(cells, header, strict=True)):
            raise SteerlineError(f"{place} repeats the header; remove it, or give the parts as several files")
        else:
            yield place, dict(zip(header, cells, strict=True))
