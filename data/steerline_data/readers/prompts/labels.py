"""The columns that go with the prompts: those to keep, and the one that gives each row's side."""

import json
import re
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from steerline_data.errors import SteerlineError, error_context
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.readers.formats.cells import check_characters
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.inputs import Input
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.reader import read_prompt_table, read_prompts

POSITIVE_LABELS = {"1", "1.0", "true", "yes", "positive", "pos"}
# An exponent needs a point or a sign: 12e3 may well be a code.
_PLAIN_NUMBER = re.compile(r"\s*-?(0|[1-9][0-9]{0,15})(\.[0-9]+([eE][-+]?[0-9]+)?|[eE][-+][0-9]+)?\s*", re.ASCII)
_LOCAL_NUMBER = re.compile(r"\s*-?(\d{1,3}([,.\s']\d{3})*[,.]\d+|\d+,\d+|[\uff0d-\uff19]+)\s*")  # 1.234,5 or full-width


def read_labels(table: UserTable, columns: Sequence[str]) -> dict[str, list[Any]]:
    return LabelReader(columns)(table)


class LabelReader:
    """For the blocks of one table, of which the first decides which columns of a CSV file are numbers."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns, self._numeric, self._kinds = columns, set[str](), dict[str, type]()

    def __call__(self, table: UserTable) -> dict[str, list[Any]]:
        labels = {name.strip(): table.column(name) for name in self._columns}
        for name, cells in labels.items():
            with error_context(f"{table.paths[0]}, column {name!r}"):
                check_characters(cells)
            if table.untyped and not table.later:
                labels[name] = _typed(table, name, cells)
                self._numeric |= set() if labels[name] is cells else {name}
            elif name in self._numeric:
                labels[name] = [_number(table, index, name, cell) for index, cell in enumerate(cells)]
            elif table.more or table.later:
                self._check_kind(table, name, cells)
        return labels

    def _check_kind(self, table: UserTable, name: str, cells: list[Any]) -> None:
        for index, cell in enumerate(cells):
            kind = float if type(cell) is int else type(cell)
            if cell is not None and self._kinds.setdefault(name, kind) is not kind:
                raise SteerlineError(
                    f"{table.where(index)}: its {name!r} is {cell!r:.40}, and that column began with another type; "
                    "mend it, or do not keep the column"
                )


def _number(table: UserTable, index: int, name: str, cell: str | None) -> Any:
    if cell and not _PLAIN_NUMBER.fullmatch(cell):
        raise SteerlineError(
            f"{table.where(index)}: its {name!r} is {cell!r:.40}, and that column began with plain numbers; "
            "mend it, or do not keep the column"
        )
    return json.loads(cell.strip()) if cell else None


@dataclass(frozen=True)
class Labelled:
    table: UserTable  # without the empty rows
    prompts: list[Prompt]
    positive: list[bool]
    skipped: list[str]  # the ids of the empty rows

    def groups(self, column: str | None) -> list[Hashable] | None:
        if not column:
            return None
        [groups] = read_labels(self.table, [column]).values()
        if not all(isinstance(group, Hashable) for group in groups):
            raise SteerlineError(f"column {column!r} holds lists or objects; name a part of it with a dotted path")
        return groups


def read_labelled(inputs: Sequence[Input], form: PromptFormat, column: str, positive_label: str | None) -> Labelled:
    table = read_prompt_table(inputs, form)
    rows = read_prompts(table, form)
    prompts = {index: row for index, row in enumerate(rows) if isinstance(row, Prompt)}
    table, skipped = table.take(list(prompts)), [row.id for row in rows if isinstance(row, EmptyRow)]
    return Labelled(table, list(prompts.values()), _sides(table, column, positive_label), skipped)


def _sides(table: UserTable, column: str, positive_label: str | None) -> list[bool]:
    """Whether each row is positive."""
    labels = ["" if cell is None else str(cell).strip().lower() for cell in table.column(column)]
    if "" in labels:
        raise SteerlineError(f"{table.where(labels.index(''))}: its {column!r} is empty")
    found = sorted(set(labels))
    if len(found) != 2:
        raise SteerlineError(f"column {column!r} must hold two labels, and holds {len(found)}: {found[:8]!r:.400}")
    positive = set(found) & (POSITIVE_LABELS if positive_label is None else {positive_label.strip().lower()})
    if len(positive) != 1:
        raise SteerlineError(f"say with --positive which label is the positive side: {found[0]!r} or {found[1]!r}")
    return [label in positive for label in labels]


def _typed(table: UserTable, name: str, cells: list[Any]) -> list[Any]:
    """A CSV column as numbers where every cell is written as a plain number, so that `007` and `NA` stay text."""
    written = {index: str(cell) for index, cell in enumerate(cells) if cell}
    others = [index for index, cell in written.items() if not _PLAIN_NUMBER.fullmatch(cell)]
    if others and (2 * len(others) < len(written) or all(_LOCAL_NUMBER.fullmatch(written[at]) for at in others)):
        warnings.warn(
            f"{table.where(others[0])}: {written[others[0]]!r:.40} is not a plain number such as 1200.5, "
            f"so the column {name!r} is kept as text",
            stacklevel=1,
        )
    if others or not written:
        return cells
    numbers = {cell: json.loads(cell.strip()) for cell in set(written.values())}
    distinct = len(set(numbers.values())) == len({cell.strip() for cell in numbers})  # 1.1 and 1.10 may be two labels
    if not distinct or max(map(abs, numbers.values())) >= 2**53:
        return cells
    return [numbers[written[index]] if index in written else None for index in range(len(cells))]
