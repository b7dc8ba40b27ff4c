"""Each row's own choices: a list in the column `choices`, or one in each of the columns that a flag names."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Choice, EmptyRow, Prompt
from steerline_data.readers.formats.cells import is_blank, list_cell, split_row
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.headers import column_name
from steerline_data.readers.prompts.prompt_format import EMPTY_ADVICE, PromptFormat
from steerline_data.readers.prompts.spacing import space_between

# pandas writes 12.0 for a column of numbers that has a gap. 12.000 may be twelve thousand.
_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,10})(\.00?)?\s*")


class OwnChoices(NamedTuple):
    choices: Sequence[Choice]
    values: Sequence[float]


class ChoiceColumns:
    """The columns of a table that give its rows their choices and values."""

    def __init__(self, table: UserTable, form: PromptFormat) -> None:
        self._table = table
        self._form = form
        self._named: dict[str, list[Any]] = {}
        self._lists: list[Any] = [None] * len(table.rows)
        self._values: list[Any] = [None] * len(table.rows)
        if not form.scored:
            return
        for name in form.choice_columns:
            self._named[name] = [form.text(cell) for cell in table.column(name, "; --choice-columns names it")]
        for name in form.choice_id_columns:
            self._named[name] = table.column(name, "; --choice-id-columns names it")
        # A row's values belong to its `choices`, and are passed over with them.
        replaced = (self._named or form.names_sides) and "choices" in table.columns
        passed_over = replaced or "choices" in map(column_name, form.ignore_column)
        if not passed_over:
            self._lists = form.optional_column(table, "choices")
            self._values = form.optional_column(table, "values")

    def is_empty(self, index: int) -> bool:
        """Tells whether the row lacks a choice that a flag names. A space or a line break is a choice."""
        if self._form.choice_id_columns:
            return any(is_blank(cells[index]) for cells in self._named.values())
        return any(cells[index] in (None, "") for cells in self._named.values())

    def values(self, index: int) -> Sequence[float]:
        values: Sequence[float] = _values(self._values[index])
        return values

    def of_row(self, index: int) -> OwnChoices:
        values = self.values(index)
        if not self._named:
            return OwnChoices(_listed_choices(self._lists[index], self._form), values)
        if self.is_empty(index):
            raise SteerlineError(f"one of its choices ({', '.join(self._named)}) is empty; {EMPTY_ADVICE}")
        read = _token_ids if self._form.choice_id_columns else _text
        return OwnChoices([read(cells[index], name) for name, cells in self._named.items()], values)

    def warn_of_joined_words(self, rows: Sequence[Prompt | EmptyRow]) -> None:
        """No space is ever added to a choice, since it may be meant to finish a word."""
        if not self._form.choice_columns:
            return
        for index, row in enumerate(rows):
            if isinstance(row, EmptyRow):
                continue
            text = row.texts[-1]
            for choice in row.choice_texts:
                if choice[0].isalpha() and space_between(text, choice):
                    warnings.warn(
                        f"{self._table.where(index)}: no space parts the prompt from its choice, so it is scored as "
                        f"{text[-20:] + choice[:20]!r}; if one is meant, start the choices' cells with it",
                        stacklevel=1,
                    )
                    return


def check_choices_used(prompts: Sequence[Prompt | EmptyRow], choices: Sequence[str], values: Sequence[float]) -> None:
    """Refuses flags that every row overrides. MMLU-style files keep the texts of the answers in `choices`."""
    rows = [prompt for prompt in prompts if isinstance(prompt, Prompt)]
    for name, given, own in (
        ("choices", tuple(choices), [row.choices for row in rows]),
        ("values", tuple(values), [row.values for row in rows]),
    ):
        if given and own and all(own) and given not in own:
            raise SteerlineError(
                f"every row has its own {name}, such as {list(own[0])!r:.80}, so none would use --{name}; "
                f"add --ignore-column {name}, or leave --{name} out"
            )


def _text(cell: object, column: str) -> str:
    if type(cell) not in (str, int):
        raise SteerlineError(
            f"its {column!r} must be one choice's text, not {cell!r:.60}; a dotted path, such as {column}.0, names "
            "a part of a cell"
        )
    return str(cell)


def _token_ids(cell: object, column: str) -> list[int]:
    """Reads one id, or a list of them. A list needs its brackets, since 10,598 may be one number."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = list_cell(cell, column)
    ids = []
    for part in cell if isinstance(cell, list) else [cell]:
        number = _WHOLE_NUMBER.fullmatch(str(part))
        if not number:
            raise SteerlineError(
                f"its {column!r} must be a token id such as 10598, or a list such as [10, 598], not {cell!r:.60}; "
                "for choices that are text, give --choice-columns"
            )
        ids.append(int(number[1]))
    return ids


def _listed_choices(cell: object, form: PromptFormat) -> list[str]:
    is_json = isinstance(cell, str) and cell.startswith("[")
    choices = split_row(cell) if isinstance(cell, str) and not is_json else list_cell(cell, "choices")
    if not isinstance(choices, list) or not all(type(choice) in (str, int) for choice in choices):
        raise SteerlineError(f"choices must be a list of strings, not {cell!r:.60}; or add --ignore-column choices")
    if is_json:  # whose escapes have just been read
        return [str(choice) for choice in choices]
    return [form.text(str(choice)) for choice in choices]


def _values(cell: object) -> Any:
    values = list_cell(cell, "values")
    if isinstance(values, list) and any(isinstance(value, int) and abs(value) > 2**1000 for value in values):
        raise SteerlineError("values must be finite")
    return values
