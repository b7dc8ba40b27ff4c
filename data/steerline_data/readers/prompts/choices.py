"""Each row's own choices: a list in the column `choices`, or one in each of the columns that a flag names."""

import re
import warnings
from collections.abc import Sequence

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Choice, EmptyRow, Prompt
from steerline_data.readers.formats.cells import is_blank, is_text_or_integer, list_cell, split_row
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.prompts.prompt_format import EMPTY_ADVICE, PromptFormat
from steerline_data.readers.prompts.spacing import space_between

# pandas writes 12.0 for a column of numbers that has a gap. 12.000 may be twelve thousand.
_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,10})(\.00?)?\s*")
_LARGEST_INTEGER_VALUE = 2**1000  # JSON has integers that are too large for `float`
_SHOWN_CHARACTERS = 20  # of a prompt's end and of a choice's start


class ChoiceColumns:
    """Reads each row's choices and values. Where nothing is scored, no row has any."""

    def __init__(self, table: UserTable, form: PromptFormat) -> None:
        self._table = table
        self._form = form
        self._named = _named_columns(table, form)
        self._lists: Sequence[object] = [None] * len(table.rows)
        self._values: Sequence[object] = [None] * len(table.rows)
        # A row's values belong to its `choices`, and are passed over with them.
        are_replaced = "choices" in table.columns and (bool(self._named) or form.names_sides)
        if form.scored and not are_replaced and not form.ignores("choices"):
            self._lists = form.optional_column(table, "choices")
            self._values = form.optional_column(table, "values")

    def is_empty(self, index: int) -> bool:
        """Tells whether the row lacks a choice that a flag names. A space or a line break is a choice."""
        if self._form.choice_id_columns:
            return any(is_blank(cells[index]) for cells in self._named.values())
        return any(cells[index] in (None, "") for cells in self._named.values())

    def choices(self, index: int) -> Sequence[Choice]:
        if not self._named:
            return _listed_choices(self._lists[index], self._form)
        if self.is_empty(index):
            raise SteerlineError(f"one of its choices ({', '.join(self._named)}) is empty; {EMPTY_ADVICE}")
        if self._form.choice_id_columns:
            return [_token_ids(cells[index], name) for name, cells in self._named.items()]
        return [_text(cells[index], name) for name, cells in self._named.items()]

    def values(self, index: int) -> Sequence[float]:
        """Returns the row's list of values. `Prompt` checks that they are numbers."""
        values = list_cell(self._values[index], "values")
        if not isinstance(values, list):
            raise SteerlineError(f"values must be a list of numbers, not {values!r:.60}")
        for value in values:
            if isinstance(value, int) and abs(value) > _LARGEST_INTEGER_VALUE:
                raise SteerlineError("values must be finite")
        return values

    def warn_of_joined_words(self, rows: Sequence[Prompt | EmptyRow]) -> None:
        """Warns of the first choice that runs into its prompt. No space is added: it may be meant to finish a word."""
        if not self._form.choice_columns:
            return
        for index, row in enumerate(rows):
            if isinstance(row, EmptyRow):
                continue
            text = row.texts[-1]
            for choice in row.choice_texts:
                if choice[0].isalpha() and space_between(text, choice):
                    joined = text[-_SHOWN_CHARACTERS:] + choice[:_SHOWN_CHARACTERS]
                    warnings.warn(
                        f"{self._table.where(index)}: no space parts the prompt from its choice, so it is scored as "
                        f"{joined!r}; if one is meant, start the choices' cells with it",
                        stacklevel=1,
                    )
                    return


def check_choices_used(prompts: Sequence[Prompt | EmptyRow], choices: Sequence[str], values: Sequence[float]) -> None:
    """Refuses flags that every row overrides. MMLU-style files keep the texts of the answers in `choices`."""
    filled = [prompt for prompt in prompts if isinstance(prompt, Prompt)]
    _check_flag_used("choices", choices, [prompt.choices for prompt in filled])
    _check_flag_used("values", values, [prompt.values for prompt in filled])


def _check_flag_used(name: str, given: Sequence[object], by_row: Sequence[Sequence[object]]) -> None:
    if given and by_row and all(by_row) and tuple(given) not in by_row:
        raise SteerlineError(
            f"every row has its own {name}, such as {list(by_row[0])!r:.80}, so none would use --{name}; "
            f"add --ignore-column {name}, or leave --{name} out"
        )


def _named_columns(table: UserTable, form: PromptFormat) -> dict[str, list[object]]:
    """Returns the cells of each column that --choice-columns or --choice-id-columns names, in the flag's order."""
    if not form.scored:
        return {}
    columns = {}
    for name in form.choice_columns:
        columns[name] = [form.unescaped(cell) for cell in table.column(name, "; --choice-columns names it")]
    for name in form.choice_id_columns:
        columns[name] = table.column(name, "; --choice-id-columns names it")
    return columns


def _text(cell: object, column: str) -> str:
    if not is_text_or_integer(cell):
        raise SteerlineError(
            f"its {column!r} must be one choice's text, not {cell!r:.60}; a dotted path, such as {column}.0, names "
            "a part of a cell"
        )
    return str(cell)


def _token_ids(cell: object, column: str) -> list[int]:
    """Reads one id, or a list of them. A list needs its brackets, since 10,598 may be one number."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = list_cell(cell, column)
    members = cell if isinstance(cell, list) else [cell]
    ids = []
    for member in members:
        number = _WHOLE_NUMBER.fullmatch(str(member))
        if not number:
            raise SteerlineError(
                f"its {column!r} must be a token id such as 10598, or a list such as [10, 598], not {cell!r:.60}; "
                "for choices that are text, give --choice-columns"
            )
        ids.append(int(number[1]))
    return ids


def _listed_choices(cell: object, form: PromptFormat) -> list[str]:
    """Reads a cell of the column `choices`: a list, or a text that is a JSON list or one CSV row."""
    is_json = isinstance(cell, str) and cell.startswith("[")
    is_csv_row = isinstance(cell, str) and not is_json
    choices = split_row(str(cell)) if is_csv_row else list_cell(cell, "choices")
    if not isinstance(choices, list) or not all(map(is_text_or_integer, choices)):
        raise SteerlineError(f"choices must be a list of strings, not {cell!r:.60}; or add --ignore-column choices")
    if is_json:  # its escapes have just been read
        return [str(choice) for choice in choices]
    return [form.unescaped(str(choice)) for choice in choices]
