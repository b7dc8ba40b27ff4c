"""Excel workbooks, with each cell as the text that it shows.

openpyxl is imported where it is used: that is slow, and seldom needed.
"""

import warnings
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, time
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.cells import FormulaError
from steerline_data.readers.formats.headers import TITLE_ROWS, FileRecords, find_header, records_of_grid, warn_of_title
from steerline_data.readers.formats.limits import UnpackLimits

if TYPE_CHECKING:
    from openpyxl.cell import Cell, MergedCell

_FilledCells = dict[int, dict[int, str]]  # the cells of a sheet that hold something, by row and then by column
_ERROR_TYPE = "e"  # the data type of a cell whose formula failed


@dataclass(frozen=True)
class _Sheet:
    """A sheet without its empty rows and columns."""

    title: str
    places: list[str]  # of each row, such as "row 3"
    rows: list[list[str]]
    header_index: int | None  # among `rows`; None if no row has an expected name


def read_workbook(path: Path, expected: Collection[str], limits: UnpackLimits) -> FileRecords:
    """Yields the rows of the one sheet that has an expected column or, if none has, of the first that is not empty."""
    sheets = _sheets(path, expected, limits)
    if not sheets:
        return
    with_header = [sheet for sheet in sheets if sheet.header_index is not None]
    if len(with_header) > 1:
        first, second, *_ = with_header
        raise SteerlineError(
            f"the sheets {first.title!r} and {second.title!r} both hold such a table; keep one in the file"
        )
    sheet = with_header[0] if with_header else sheets[0]
    start = sheet.header_index or 0
    warn_of_title(path, chain.from_iterable(sheet.rows[:start]), sheet.places[start])
    yield from records_of_grid(zip(sheet.places[start:], sheet.rows[start:], strict=True))


def _sheets(path: Path, expected: Collection[str], limits: UnpackLimits) -> list[_Sheet]:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles, which we do not use
        try:
            filled_by_title = _filled_cells(file, limits)
        except (SteerlineError, MemoryError):
            raise
        except Exception as error:  # openpyxl raises whatever its zip and XML readers do
            raise SteerlineError(f"not an Excel workbook ({error}); save it as .xlsx, without a password") from None

    sheets = []
    cells = 0
    for title, filled in filled_by_title.items():
        columns = sorted({column for row in filled.values() for column in row})
        cells += len(filled) * len(columns)
        limits.check(cells=cells)
        rows = [[row.get(column, "") for column in columns] for row in filled.values()]
        places = [f"row {number}" for number in filled]
        sheets.append(_Sheet(title, places, rows, find_header(rows[:TITLE_ROWS], expected)))
    return sheets


def _filled_cells(file: BinaryIO, limits: UnpackLimits) -> dict[str, _FilledCells]:
    """Returns the cells of each sheet that has any text, by the sheet's title."""
    import openpyxl

    limits.check(xml_size=sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
    sheets: dict[str, _FilledCells] = {}
    cells = 0
    characters = 0
    for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # some programs record too few rows, and a stray format makes far too many
        for number, row in enumerate(sheet.iter_rows(), 1):
            cells += len(row) + 1  # an empty row counts too
            if not row and cells < limits.cells:  # a far cell has a million of these before it
                continue
            filled = {column: _shown(cell) for column, cell in enumerate(row) if cell.value is not None}
            characters += sum(map(len, filled.values()))
            limits.check(size=characters, cells=cells)
            if any(text.strip() for text in filled.values()):
                sheets.setdefault(sheet.title, {})[number] = filled
    return sheets


def _shown(cell: "Cell | MergedCell") -> str:
    """Returns what saving the sheet as CSV would give, but with a number's every digit."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == _ERROR_TYPE:
        return FormulaError(value)
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and float(value).is_integer():
        digits = str(int(value))
        has_leading_zeros = set(cell.number_format) == {"0"}  # the format 000 shows 7 as 007
        return digits.zfill(len(cell.number_format)) if has_leading_zeros else digits
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value)
