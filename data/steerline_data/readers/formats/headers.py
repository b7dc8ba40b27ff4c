"""Column names, and finding them in a grid of cells that may have a title above it."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from steerline_data.errors import SteerlineError

Placed = Iterator[tuple[str, Any]]  # where a record stands in its file, and the record
TITLE_ROWS = 30


def column_name(name: str) -> str:
    return name.strip().lower()


def header_of(names: Iterable[str]) -> list[str]:
    header = [column_name(name) for name in names]
    if len(set(header)) < len(header):
        raise SteerlineError(f"two columns are named {Counter(header).most_common(1)[0][0]!r:.80}")
    return header


def width(cells: Sequence[str]) -> int:
    """Up to the last cell that is filled: a spreadsheet pads a title with empty cells."""
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def find_header(rows: Sequence[Sequence[str]], expected: Collection[str]) -> int | None:
    """The first row with an expected name, if all that stands above it is a title."""
    for index, cells in enumerate(rows):
        if named := [at for at, cell in enumerate(cells) if column_name(cell) in expected]:
            above = max(map(width, rows[:index]), default=0)
            # Else the name is a value in some other column, as `text` is under `modality`.
            below = (row[at] for row in rows[index + 1 :] for at in named if at < len(row))
            is_value = above >= width(cells) or (above > 1 and any(column_name(cell) in expected for cell in below))
            return None if is_value else index
    return None


def warn_of_title(path: Path, title: Sequence[Sequence[str]], place: str) -> None:
    if first := next((cell.strip() for cell in chain(*title) if cell.strip()), None):
        warnings.warn(f"{path}: the header is {place}; skipping {first!r:.40} above it", stacklevel=1)


def records(rows: Placed, advice: str = "") -> Placed:
    """The rows below the first one, as objects with its names."""
    header: list[str] = []
    for place, cells in rows:
        if not width(cells):
            continue
        if cells[0].strip() == "```" and width(cells) == 1 and len(cells) != len(header):
            raise SteerlineError(f"{place} is a Markdown code fence; remove it, and its partner")
        if not header:
            header = header_of(cell if cell.strip() else f"column {at}" for at, cell in enumerate(cells, 1))
        elif len(cells) != len(header):
            raise SteerlineError(
                f"{place} has {len(cells)} cells and the header has {len(header)} ({', '.join(header)!r:.80}){advice}"
            )
        elif len(header) > 1 and all(column_name(cell) in (name, "") for cell, name in zip(cells, header, strict=True)):
            raise SteerlineError(f"{place} repeats the header; remove it, or give the parts as several files")
        else:
            yield place, dict(zip(header, cells, strict=True))
