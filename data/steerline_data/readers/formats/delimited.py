"""CSV and TSV files."""

import csv
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.headers import (
    TITLE_ROWS,
    FileRecords,
    GridRows,
    find_header,
    records_of_grid,
    warn_of_title,
)

_HEAD_LINES = 4096  # the header is looked for in this many
_LONGEST_CELL = 2**31 - 1  # the most that csv allows on every platform


class _HeaderLine(NamedTuple):
    line_index: int  # from 0
    delimiter: str


def read_delimited(lines: Iterator[str], path: Path, expected: Collection[str], tabs: bool) -> FileRecords:
    """Returns the rows below the header. With `tabs`, a tab is the delimiter unless the header shows another."""
    head = list(islice(lines, _HEAD_LINES))
    if not head:
        return iter(())
    csv.field_size_limit(_LONGEST_CELL)
    start, delimiter = _find_header_line(head, expected, "\t,;" if tabs else ",;\t")
    title = [line.strip(',;\t"\n') for line in head[:start]]
    warn_of_title(path, title, f"row {start + 1}")
    is_spaced = _has_space_after_delimiters(head[start], delimiter)
    rows = _grid_rows(chain(head[start:], lines), start + 1, delimiter, is_spaced)
    return records_of_grid(rows, f"; a cell that holds {delimiter!r} needs double quotes, and the header comes first")


def _grid_rows(lines: Iterable[str], first_line: int, delimiter: str, is_spaced: bool) -> GridRows:
    """Yields each row with the line on which it begins. A quoted cell may run over several."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise SteerlineError(f"line {line} has unbalanced double quotes ({error})") from None


def _has_space_after_delimiters(header: str, delimiter: str) -> bool:
    """Tells whether the header is written as in `id, text, label`."""
    _, *later_names = header.strip().split(delimiter)
    return bool(later_names) and all(name.startswith(" ") for name in later_names if name)


def _find_header_line(lines: list[str], expected: Collection[str], delimiters: str) -> _HeaderLine:
    """Returns the header's line and the delimiter, which the header alone decides: prose is full of commas.

    The earliest line that has an expected name under some delimiter wins, with the delimiter that it has most of.
    Where no line has one, the header is the first that is not empty. Ties go to the first of `delimiters`.
    """
    candidates = []
    for delimiter in delimiters:
        line_index = _line_with_expected_name(lines, expected, delimiter)
        if line_index is not None:
            candidates.append(_HeaderLine(line_index, delimiter))
    if not candidates:
        first_filled = next((index for index, line in enumerate(lines) if line.strip(",;\t \n")), 0)
        candidates = [_HeaderLine(first_filled, delimiter) for delimiter in delimiters]
    earliest = min(candidate.line_index for candidate in candidates)
    tied_delimiters = [candidate.delimiter for candidate in candidates if candidate.line_index == earliest]
    return _HeaderLine(earliest, max(tied_delimiters, key=lines[earliest].count))


def _line_with_expected_name(lines: list[str], expected: Collection[str], delimiter: str) -> int | None:
    """Returns the index of the line on which the header begins, if there is a header under this delimiter."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    first_lines = [0]  # of each row, and of the one after the last
    for cells in islice(reader, TITLE_ROWS):
        rows.append(cells)
        first_lines.append(reader.line_num)
    header_index = find_header(rows, expected)
    return None if header_index is None else first_lines[header_index]
