"""A user's table once it is read, and its columns by name or by dotted path."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.formats.headers import TITLE_ROWS, column_name
from steerline_data.readers.formats.json_files import member, parse_cell
from steerline_data.readers.formats.workbooks import FormulaError

_ABSENT = object()


class Row(dict[str, Any]):
    """Gives None for a column that its record left out."""

    def __missing__(self, column: str) -> None:
        return None


@dataclass(frozen=True)
class UserTable:
    """Column names are trimmed and lower-case. Cells are as they were written."""

    paths: list[Path]
    columns: list[str]
    rows: list[Row]
    places: list[tuple[Path, str]]
    numbers: Sequence[int]  # of the rows in the files, from 0; a sample keeps them
    untyped: bool  # whether numbers, too, are strings
    more: bool = False  # of a table that is read in blocks: whether one follows this
    later: bool = False  # and whether one came before it

    def where(self, index: int) -> str:
        return "{}, {}".format(*self.places[index])

    def require(self, *columns: str, hint: str = "") -> None:
        for column in columns:
            self.column(column, hint)

    def column(self, name: str, hint: str = "") -> list[Any]:
        """The cells of a column, or at a path into one, such as `meta.source` or `answers.0`."""
        name = column_name(name)
        root = next((start for start in starts_of(name) if start in self.columns), None)
        if root is None:
            raise self._no_column(name, hint)
        cells = [row[root] for row in self.rows]
        for index, cell in enumerate(cells):
            if isinstance(cell, FormulaError):
                raise SteerlineError(
                    f"{self.where(index)}: its {root!r} is the error {cell}; if it is meant as text, "
                    "put an apostrophe before it"
                )
        if root == name:
            return cells
        with error_context(f"{self.paths[0]}, column {root!r}"):
            found = [_follow(cell, name[len(root) + 1 :].split(".")) for cell in cells]
        if not self.later and all(cell is _ABSENT for cell in found):
            raise SteerlineError(f"{self.paths[0]} has no column {name!r}; its first {root!r} is {cells[0]!r:.200}")
        return [None if cell is _ABSENT else cell for cell in found]

    def take(self, indices: Sequence[int]) -> "UserTable":
        return replace(
            self,
            rows=[self.rows[at] for at in indices],
            places=[self.places[at] for at in indices],
            numbers=[self.numbers[at] for at in indices],
        )

    def sample(self, count: int, seed: int, counted: Sequence[bool]) -> "UserTable":
        """Draws rows until `count` of them are counted ones, and keeps their order. A larger sample holds a smaller."""
        draw = random.Random(seed).random  # the one method whose numbers Python keeps the same in every release
        chosen = []
        for index in sorted(range(len(self.rows)), key=lambda _: draw()):
            chosen.append(index)
            if not (count := count - counted[index]):
                break
        return self.take(sorted(chosen))

    def _no_column(self, name: str, hint: str) -> SteerlineError:
        known = ", ".join(map(repr, self.columns))
        for index, row in enumerate(self.rows[:TITLE_ROWS] if self.untyped else ()):
            if name in map(column_name, row.values()):
                hint += f". If {self.places[index][1]} is the header, remove what stands above it"
                break
        return SteerlineError(f"{self.paths[0]} has no column {name!r}; its columns are {known:.400}{hint}")


def starts_of(path: str) -> list[str]:
    """The columns that a dotted path may begin with, the longest first: a column's own name may hold a dot."""
    keys = column_name(path).split(".")
    return [".".join(keys[:count]) for count in range(len(keys), 0, -1)]


def _follow(cell: object, keys: list[str]) -> object:
    with suppress(LookupError, ValueError):
        for key in keys:
            cell = member(parse_cell(cell) if isinstance(cell, str) else cell, key)
        return cell
    return _ABSENT
