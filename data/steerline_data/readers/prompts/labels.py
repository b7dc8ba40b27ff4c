"""The columns that go with the prompts: those to keep, and the one that gives each row's side."""

import json
import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from steerline_data.errors import SteerlineError, error_context
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.readers.formats.cells import check_characters
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.inputs import Input
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.reader import read_prompt_table, read_prompts
from steerline_data.two_labels import POSITIVE_LABELS, as_label, ask_for_positive

# An exponent needs a point or a sign: 12e3 may well be a code.
_PLAIN_NUMBER = re.compile(r"\s*-?(0|[1-9][0-9]{0,15})(\.[0-9]+([eE][-+]?[0-9]+)?|[eE][-+][0-9]+)?\s*", re.ASCII)
# Such as 1.234,5 or 0,5, or full-width digits.
_LOCAL_NUMBER = re.compile(r"\s*-?(\d{1,3}([,.\s']\d{3})*[,.]\d+|\d+,\d+|[\uff0d-\uff19]+)\s*")
_INEXACT_FROM = 2**53  # from here on, a float64 cannot hold every integer
_SHOWN_LABELS = 8


def read_labels(table: UserTable, columns: Sequence[str]) -> dict[str, list[object]]:
    """Returns the cells of these columns, with numbers in place of the texts of a CSV column that has only those."""
    return LabelReader(columns)(table)


class LabelReader:
    """Does `read_labels` for the blocks of one table, of which the first decides each column's type."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        self._numeric: set[str] = set()  # the columns of an untyped table that began with plain numbers
        self._types: dict[str, type] = {}  # of each other column's first cell that is not null

    def __call__(self, table: UserTable) -> dict[str, list[object]]:
        cells_by_name = {name.strip(): table.column(name) for name in self._columns}
        return {name: self._read_column(table, name, cells) for name, cells in cells_by_name.items()}

    def _read_column(self, table: UserTable, name: str, cells: list[object]) -> list[object]:
        with error_context(f"{table.paths[0]}, column {name!r}"):
            check_characters(cells)
        if table.untyped and not table.later:
            numbers = _numbers_if_plain(table, name, cells)
            if numbers is None:
                return cells
            self._numeric.add(name)
            return numbers
        if name in self._numeric:
            return _required_numbers(table, name, cells)
        if table.more or table.later:
            self._check_type(table, name, cells)
        return cells

    def _check_type(self, table: UserTable, name: str, cells: Sequence[object]) -> None:
        for index, cell in enumerate(cells):
            if cell is None:
                continue
            cell_type = float if type(cell) is int else type(cell)  # JSON writes 1.0 as 1
            column_type = self._types.setdefault(name, cell_type)
            if cell_type is not column_type:
                raise _unlike_its_column(table.where(index), name, cell, "another type")


@dataclass(frozen=True)
class Labelled:
    """Prompts that a column of labels parts into two sides."""

    table: UserTable  # without the empty rows
    prompts: list[Prompt]
    positive: list[bool]  # one for each prompt
    skipped: list[str]  # the ids of the empty rows

    def groups(self, column: str | None) -> list[Hashable] | None:
        """Returns each prompt's cell in the column, if one is named."""
        if not column:
            return None
        [cells] = read_labels(self.table, [column]).values()
        groups = [cell for cell in cells if isinstance(cell, Hashable)]
        if len(groups) < len(cells):
            raise SteerlineError(f"column {column!r} holds lists or objects; name a part of it with a dotted path")
        return groups


def read_labelled(inputs: Sequence[Input], form: PromptFormat, column: str, positive_label: str | None) -> Labelled:
    """Reads prompts whose `column` holds one of two labels. Without `positive_label`, one must be a usual one."""
    table = read_prompt_table(inputs, form)
    rows = read_prompts(table, form)
    prompts = {index: row for index, row in enumerate(rows) if isinstance(row, Prompt)}
    skipped = [row.id for row in rows if isinstance(row, EmptyRow)]
    filled_table = table.take(list(prompts))
    return Labelled(filled_table, list(prompts.values()), _are_positive(filled_table, column, positive_label), skipped)


def _are_positive(table: UserTable, column: str, positive_label: str | None) -> list[bool]:
    labels = [as_label(cell) for cell in table.column(column)]
    if "" in labels:
        raise SteerlineError(f"{table.where(labels.index(''))}: its {column!r} is empty")
    distinct = sorted(set(labels))
    if len(distinct) != 2:
        raise SteerlineError(
            f"column {column!r} must hold two labels, and holds {len(distinct)}: {distinct[:_SHOWN_LABELS]!r:.400}"
        )
    first, second = distinct
    positive = POSITIVE_LABELS if positive_label is None else {as_label(positive_label)}
    if (first in positive) == (second in positive):
        raise SteerlineError(ask_for_positive(distinct))
    return [label in positive for label in labels]


def _numbers_if_plain(table: UserTable, name: str, cells: Sequence[object]) -> list[object] | None:
    """Returns a CSV column as numbers if every filled cell is a plain one, and else None: `007` and `NA` stay text."""
    texts = {index: str(cell) for index, cell in enumerate(cells) if cell}
    if not texts:
        return None
    if not_plain := {index: text for index, text in texts.items() if not _PLAIN_NUMBER.fullmatch(text)}:
        _warn_if_nearly_numbers(table, name, not_plain, len(texts))
        return None
    numbers = {text: json.loads(text.strip()) for text in set(texts.values())}
    spellings = {text.strip() for text in numbers}
    if len(set(numbers.values())) < len(spellings):  # 1.1 and 1.10 may be two labels
        return None
    if any(abs(number) >= _INEXACT_FROM for number in numbers.values()):
        return None
    return [numbers[texts[index]] if index in texts else None for index in range(len(cells))]


def _warn_if_nearly_numbers(table: UserTable, name: str, not_plain: Mapping[int, str], filled: int) -> None:
    """Warns if most of the `filled` cells are plain numbers, or all the others are numbers in some local style."""
    most_are_plain = len(not_plain) < filled / 2
    if most_are_plain or all(map(_LOCAL_NUMBER.fullmatch, not_plain.values())):
        first = min(not_plain)
        warnings.warn(
            f"{table.where(first)}: {not_plain[first]!r:.40} is not a plain number such as 1200.5, "
            f"so the column {name!r} is kept as text",
            stacklevel=1,
        )


def _required_numbers(table: UserTable, name: str, cells: Sequence[object]) -> list[object]:
    """Returns a later block of a column that began with plain numbers, and refuses any other text in it."""
    numbers: list[object] = []
    for index, cell in enumerate(cells):
        if not cell:
            numbers.append(None)
        elif _PLAIN_NUMBER.fullmatch(str(cell)):
            numbers.append(json.loads(str(cell).strip()))
        else:
            raise _unlike_its_column(table.where(index), name, cell, "plain numbers")
    return numbers


def _unlike_its_column(where: str, name: str, cell: object, began_with: str) -> SteerlineError:
    return SteerlineError(
        f"{where}: its {name!r} is {cell!r:.40}, and that column began with {began_with}; "
        "mend it, or do not keep the column"
    )
