"""From a user's table to prompts and their labels."""

import csv
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steerline_data.errors import SteerlineError, about
from steerline_data.grids import column_name
from steerline_data.prompt import Prompt
from steerline_data.user_tables import Row, UserTable, read_table

_FORMS = ("messages", "token_ids")


@dataclass(frozen=True)
class PromptFormat:
    text_column: str | None = None
    id_column: str | None = None
    chat: bool = False
    prefill: str = ""
    scored: bool = False  # else columns named choices and values are not ours to read
    encoding: str | None = None

    def read(self, paths: Sequence[Path], *also_expected: str) -> UserTable:
        expected = [column_name(self.text_column)] if self.text_column else ["text", *_FORMS]
        return read_table(paths, [*expected, *also_expected], self.encoding)


def read_prompts(table: UserTable, form: PromptFormat) -> list[Prompt]:
    text_column, id_column = column_name(form.text_column or "text"), column_name(form.id_column or "id")
    if form.text_column or not any(name in table.columns for name in _FORMS):
        table.require(text_column, hint="; name the one that holds the prompts with --text-column")
    if form.id_column:
        table.require(id_column)
    table.require(*(name for name in (text_column, id_column, "prefill", "choices") if name in table.columns))
    prompts = []
    seen: dict[str, int] = {}
    for index, row in enumerate(table.rows):
        with about(table.where(index)):
            identifier = row.get(id_column, index)
            identifier = identifier.strip() if isinstance(identifier, str) else identifier
            if identifier is None or identifier == "":
                raise SteerlineError(f"its {id_column!r} is empty; give every row an id, or none")
            if seen.setdefault(str(identifier), index) != index:
                raise SteerlineError(f"id {identifier!r} is also used at {table.where(seen[str(identifier)])}")
            # A named text column is the whole prompt, whatever other forms the file holds.
            forms = {} if form.text_column else {name: _list_cell(row, name) for name in _FORMS}
            prompts.append(_prompt(row, row.get(text_column), forms, str(identifier), form))
    return prompts


def _prompt(row: Row, text: Any, forms: dict[str, Any], identifier: str, form: PromptFormat) -> Prompt:
    if form.chat and text and isinstance(text, str) and not any(forms.values()):
        text, forms = None, {"messages": [{"role": "user", "content": text}]}
    if not form.scored:
        row = {"prefill": row.get("prefill")}
    choices = row.get("choices")
    if isinstance(choices, str) and not choices.startswith("["):
        choices = split_row(choices)
    else:
        choices = _list_cell(row, "choices")
    return Prompt(
        text,
        **forms,
        prefill=row.get("prefill") or form.prefill,
        id=identifier,
        choices=[str(c) if type(c) is int else c for c in choices] if isinstance(choices, list) else choices,
        values=_list_cell(row, "values"),
    )


def split_row(text: str) -> list[str]:
    """One CSV row, with its spaces kept."""
    try:
        return next(csv.reader([text], strict=True), [])
    except csv.Error as error:
        raise SteerlineError(f"{text!r} is not one CSV row ({error})") from None


def _list_cell(row: Row, column: str) -> Any:
    """A list, which a CSV cell holds as JSON, with or without the brackets."""
    cell = row.get(column)
    if not isinstance(cell, str):
        return [] if cell is None else cell
    try:
        return json.loads(cell if cell.lstrip().startswith("[") else f"[{cell}]")
    except ValueError:
        raise SteerlineError(f"{column} must be a JSON list, not {cell!r:.60}") from None


def read_labels(table: UserTable, columns: Sequence[str]) -> dict[str, list[Any]]:
    table.require(*map(column_name, columns))
    labels = {name.strip(): [row[column_name(name)] for row in table.rows] for name in columns}
    return {name: _typed(cells) if table.untyped else cells for name, cells in labels.items()}


def _typed(cells: list[str]) -> list[Any]:
    """A CSV column as numbers where every cell is written as a plain number, so that `007` and `NA` stay text."""
    with suppress(ValueError):
        numbers: list[Any] = [json.loads(cell, parse_constant=str) if cell else None for cell in cells]
        written = [(number, cell) for number, cell in zip(numbers, cells, strict=True) if cell]
        plain = all(type(n) in (int, float) and abs(n) < 2**53 and "e" not in cell.lower() for n, cell in written)
        if written and plain and len(set(numbers)) == len(set(cells)):  # 1.1 and 1.10 may be two labels
            return numbers
    return cells
