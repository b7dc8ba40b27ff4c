"""A user's table once it is read, and its columns by name or by dotted path."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.formats.cells import FormulaError
from steerline_data.readers.formats.headers import TITLE_ROWS, column_name
from steerline_data.readers.formats.json_files import member, parse_cell

_ABSENT = object()  # what a dotted path leads to in a cell that lacks it, where None would be a null that is there


class TableRow(dict[str, object]):
    """Maps column names to cells, and gives None for a column that its record left out."""

    def __missing__(self, column: str) -> None:
        return None


class RowPlace(NamedTuple):
    """Where a row stands, for messages."""

    path: Path
    within_file: str  # such as "line 3"

    def __str__(self) -> str:
        return f"{self.path}, {self.within_file}"


@dataclass(frozen=True)
class UserTable:
    """The rows of a user's files, or one block of them.

    Column names are trimmed and lower-case. Cells are as they were written.
    """

    paths: list[Path]
    columns: list[str]
    rows: list[TableRow]
    places: list[RowPlace]  # one for each row
    numbers: Sequence[int]  # each row's number in the files, from 0, which a sample keeps
    untyped: bool  # whether the format has only text, so that numbers, too, are strings
    more: bool = False  # whether another block follows this one
    later: bool = False  # whether another block came before this one

    def where(self, index: int) -> str:
        """Returns a row's file and line, to begin a message."""
        return str(self.places[index])

    def require(self, *columns: str, hint: str = "") -> None:
        """Refuses a table that lacks one of the columns. `hint` ends the message."""
        for column in columns:
            self.column(column, hint)

    def column(self, name: str, hint: str = "") -> list[object]:
        """Returns the cells of a column, or what they hold at a dotted path such as `meta.source` or `answers.0`."""
        name = column_name(name)
        root = next((start for start in starts_of(name) if start in self.columns), None)
        if root is None:
            raise self._no_column(name, hint)
        cells = [row[root] for row in self.rows]
        self._refuse_formula_errors(root, cells)
        if root == name:
            return cells
        keys = name.removeprefix(f"{root}.").split(".")
        with error_context(f"{self.paths[0]}, column {root!r}"):
            parts = [_follow(cell, keys) for cell in cells]
        if not self.later and all(part is _ABSENT for part in parts):
            raise SteerlineError(f"{self.paths[0]} has no column {name!r}; its first {root!r} is {cells[0]!r:.200}")
        return [None if part is _ABSENT else part for part in parts]

    def take(self, indices: Sequence[int]) -> "UserTable":
        return replace(
            self,
            rows=[self.rows[index] for index in indices],
            places=[self.places[index] for index in indices],
            numbers=[self.numbers[index] for index in indices],
        )

    def sample(self, count: int, seed: int, counted: Sequence[bool]) -> "UserTable":
        """Draws rows until `count` of them are counted ones, and keeps their order. A larger sample holds a smaller."""
        generator = random.Random(seed)
        # Not `shuffle`: `random` is the one method whose numbers Python keeps the same in every release.
        shuffled = sorted(range(len(self.rows)), key=lambda _: generator.random())
        chosen = []
        wanted = count
        for index in shuffled:
            chosen.append(index)
            if counted[index]:
                wanted -= 1
            if wanted == 0:
                break
        return self.take(sorted(chosen))

    def _refuse_formula_errors(self, column: str, cells: Sequence[object]) -> None:
        for index, cell in enumerate(cells):
            if isinstance(cell, FormulaError):
                raise SteerlineError(
                    f"{self.where(index)}: its {column!r} is the error {cell}; if it is meant as text, "
                    "put an apostrophe before it"
                )

    def _no_column(self, name: str, hint: str) -> SteerlineError:
        known = ", ".join(map(repr, self.columns))
        if place := self._possible_header(name):
            hint += f". If {place.within_file} is the header, remove what stands above it"
        return SteerlineError(f"{self.paths[0]} has no column {name!r}; its columns are {known:.400}{hint}")

    def _possible_header(self, name: str) -> RowPlace | None:
        """Returns the place of a row near the top that has the column's name as a cell."""
        if not self.untyped:
            return None
        for row, place in zip(self.rows[:TITLE_ROWS], self.places, strict=False):
            if any(isinstance(cell, str) and column_name(cell) == name for cell in row.values()):
                return place
        return None


def starts_of(path: str) -> list[str]:
    """Returns the columns that a dotted path may begin with, the longest first: a column's name may hold a dot."""
    keys = column_name(path).split(".")
    return [".".join(keys[:count]) for count in range(len(keys), 0, -1)]


def _follow(cell: object, keys: list[str]) -> object:
    """Returns what the cell holds at the keys, or _ABSENT. A text on the way is read as JSON."""
    part = cell
    try:
        for key in keys:
            if isinstance(part, str):
                part = parse_cell(part)
            part = member(part, key)
    except (LookupError, ValueError):
        return _ABSENT
    return part
