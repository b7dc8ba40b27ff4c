"""CSV and TSV files."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.headers import TITLE_ROWS, Placed, find_header, records, warn_of_title

_HEAD_LINES = 4096  # in which the header is looked for


def read_delimited(text: Iterator[str], path: Path, expected: Collection[str], tabs: bool) -> Placed:
    """`text` is its lines."""
    lines = list(islice(text, _HEAD_LINES))
    csv.field_size_limit(2**31 - 1)
    start, delimiter = _header(lines, expected, "\t,;" if tabs else ",;\t")
    warn_of_title(path, [[line.strip(',;\t"\n')] for line in lines[:start]], f"row {start + 1}")
    names = "".join(lines[start : start + 1]).strip().split(delimiter)
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:] if name)  # as in `id, text, label`
    reader = csv.reader(chain(lines[start:], text), delimiter=delimiter, skipinitialspace=spaced, strict=True)

    def rows() -> Placed:
        line = start + 1
        try:
            for cells in reader:
                yield f"line {line}", cells
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise SteerlineError(f"line {line} has unbalanced double quotes ({error})") from None

    return records(rows(), f"; a cell that holds {delimiter!r} needs double quotes, and the header comes first")


def _header(lines: list[str], expected: Collection[str], delimiters: str) -> tuple[int, str]:
    """The header's line, and the delimiter. The header alone decides it: prose is full of commas and semicolons."""
    first = next((index for index, line in enumerate(lines) if line.strip(",;\t \n")), 0)
    usual = max(delimiters, key="".join(lines[first : first + 1]).count)
    found = []
    for delimiter in delimiters:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        top = [(cells, reader.line_num) for cells in islice(reader, TITLE_ROWS)]
        if (index := find_header([cells for cells, _ in top], expected)) is not None:
            found.append((top[index - 1][1] if index else 0, delimiter))
    return min(found, key=lambda one: (one[0], -lines[one[0]].count(one[1])), default=(first, usual))
