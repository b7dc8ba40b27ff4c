"""Column names, and finding them in a grid of cells that may have a title above it."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from steerline_data.errors import SteerlineError

# Every format's reader gives pairs: where a record stands in its file, such as "line 3", and the record.
FileRecords = Iterator[tuple[str, object]]
GridRows = Iterable[tuple[str, Sequence[str]]]  # the same for CSV and workbooks, before the cells have names
TITLE_ROWS = 30  # a header is looked for in this many


def column_name(name: str) -> str:
    return name.strip().lower()


def header_of(names: Iterable[str]) -> list[str]:
    """Returns the names as a table has them, and refuses two that are then the same."""
    header = [column_name(name) for name in names]
    if len(set(header)) < len(header):
        [(repeated, _)] = Counter(header).most_common(1)
        raise SteerlineError(f"two columns are named {repeated!r:.80}")
    return header


def find_header(rows: Sequence[Sequence[str]], expected: Collection[str]) -> int | None:
    """Returns the index of the first row with an expected name, if all that stands above it is a title."""
    for index, cells in enumerate(rows):
        if any(column_name(cell) in expected for cell in cells):
            return None if _is_row_of_data(rows, index, expected) else index
    return None


def warn_of_title(path: Path, title_cells: Iterable[str], header_place: str) -> None:
    for cell in title_cells:
        if text := cell.strip():
            warnings.warn(f"{path}: the header is {header_place}; skipping {text!r:.40} above it", stacklevel=1)
            return


def records_of_grid(rows: GridRows, advice: str = "") -> FileRecords:
    """Yields the rows below the first one, as objects with its names. `advice` is for a row of another length."""
    header: list[str] = []
    for place, cells in rows:
        width = _filled_width(cells)
        if width == 0:
            continue
        if width == 1 and cells[0].strip() == "```" and len(cells) != len(header):
            raise SteerlineError(f"{place} is a Markdown code fence; remove it, and its partner")
        if not header:
            header = header_of(cell if cell.strip() else f"column {number}" for number, cell in enumerate(cells, 1))
        elif len(cells) != len(header):
            raise SteerlineError(
                f"{place} has {len(cells)} cells and the header has {len(header)} ({', '.join(header)!r:.80}){advice}"
            )
        elif _repeats_header(cells, header):
            raise SteerlineError(f"{place} repeats the header; remove it, or give the parts as several files")
        else:
            yield place, dict(zip(header, cells, strict=True))


def _is_row_of_data(rows: Sequence[Sequence[str]], index: int, expected: Collection[str]) -> bool:
    """Tells whether the expected name in a row is a value of some other column, as `text` is under `modality`."""
    cells = rows[index]
    widest_above = max(map(_filled_width, rows[:index]), default=0)
    if widest_above >= _filled_width(cells):  # a title is narrower than its table
        return True
    if widest_above <= 1:
        return False
    # Several cells above may be a title, or the real header. In a column of data, such a name comes again.
    columns = [column for column, cell in enumerate(cells) if column_name(cell) in expected]
    cells_below = [row[column] for row in rows[index + 1 :] for column in columns if column < len(row)]
    return any(column_name(cell) in expected for cell in cells_below)


def _filled_width(cells: Sequence[str]) -> int:
    """Counts the cells up to the last that is filled: a spreadsheet pads a title with empty ones."""
    width = len(cells)
    while width > 0 and not cells[width - 1].strip():
        width -= 1
    return width


def _repeats_header(cells: Sequence[str], header: Sequence[str]) -> bool:
    if len(header) == 1:  # the column's name may well be one of its texts
        return False
    return all(column_name(cell) in (name, "") for cell, name in zip(cells, header, strict=True))
