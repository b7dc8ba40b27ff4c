"""Excel workbooks, with each cell as the text that it shows."""

import warnings
import zipfile
from collections.abc import Collection
from datetime import datetime, time
from pathlib import Path
from typing import Any

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.headers import TITLE_ROWS, Placed, find_header, records, warn_of_title
from steerline_data.readers.formats.limits import Limits

Sheet = dict[int, dict[int, str]]  # the cells that hold something, by row and column


class FormulaError(str):
    """What a cell shows in place of a value, such as #NAME?."""


def read_workbook(path: Path, expected: Collection[str], limits: Limits) -> Placed:
    """The one sheet that has an expected column."""
    grids, cells = {}, 0
    for title, sheet in _sheets(path, limits).items():
        columns = sorted({column for row in sheet.values() for column in row})
        limits.check(cells=(cells := cells + len(sheet) * len(columns)))
        grids[title] = [(f"row {number}", [row.get(at, "") for at in columns]) for number, row in sheet.items()]
    starts = {title: find_header([row for _, row in grid[:TITLE_ROWS]], expected) for title, grid in grids.items()}
    titles = [title for title, start in starts.items() if start is not None] or list(grids)[:1]
    if len(titles) > 1:
        raise SteerlineError(f"the sheets {titles[0]!r} and {titles[1]!r} both hold such a table; keep one in the file")
    for title in titles:
        grid, start = grids[title], starts[title] or 0
        warn_of_title(path, [row for _, row in grid[:start]], grid[start][0])
        yield from records(iter(grid[start:]))


def _sheets(path: Path, limits: Limits) -> dict[str, Sheet]:
    import openpyxl

    sheets: dict[str, Sheet] = {}
    cells = size = 0
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles, which we do not use
        try:
            limits.check(xml_size=sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs record too few rows, and a stray format makes far too many
                for number, row in enumerate(sheet.iter_rows(), 1):
                    cells += len(row) + 1
                    if row or cells >= limits.cells:
                        filled = {at: _shown(cell) for at, cell in enumerate(row) if cell.value is not None}
                        limits.check(size=(size := size + sum(map(len, filled.values()))), cells=cells)
                        if any(text.strip() for text in filled.values()):
                            sheets.setdefault(sheet.title, {})[number] = filled
        except (SteerlineError, MemoryError):
            raise
        except Exception as error:  # it raises whatever its zip and XML readers do
            raise SteerlineError(f"not an Excel workbook ({error}); save it as .xlsx, without a password") from None
    return sheets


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
    return str(value)
