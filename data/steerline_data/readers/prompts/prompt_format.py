"""How a user's table is to be read: the command's flags, and the SDK's keywords of the same names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Prompt
from steerline_data.readers.formats.cells import check_characters
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.headers import column_name
from steerline_data.readers.formats.inputs import Input
from steerline_data.readers.formats.json_files import LIST_COLUMNS
from steerline_data.readers.formats.tables import read_tables
from steerline_data.readers.prompts.conversations import Conversation, as_conversation, has_system
from steerline_data.readers.prompts.escapes import unescape, warn_of_escapes
from steerline_data.readers.prompts.templates import Template
from steerline_data.readers.prompts.unseen import warn_of_unseen

EMPTY_ADVICE = "give --skip-empty to leave such rows out"


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """Holds the flags, which docs/command-line.md describes, and applies those that every kind of row shares."""

    encoding: str | None = None
    stdin_format: str | None = None
    field: str | None = None
    escapes: bool = False
    text_column: str | None = None
    messages_column: str | None = None
    template: str | None = None
    id_column: str | None = None
    choice_columns: Sequence[str] = ()
    choice_id_columns: Sequence[str] = ()
    positive_column: str | None = None
    negative_column: str | None = None
    ignore_column: Sequence[str] = ()
    span: Sequence[str] = ()  # each COLUMN, or NAME=COLUMN
    chat: bool = False
    system: str = ""
    prefill: str = ""
    skip_empty: bool = False
    sample: int | None = None
    sample_seed: int = 0
    scored: bool = False  # whether columns named choices and values are the rows' own choices and values
    pairs: bool = False  # whether columns named positive and negative are the sides of a pair

    def __post_init__(self) -> None:
        prompt_flags = [flag for flag in (self.text_column, self.messages_column, self.template) if flag is not None]
        if len(prompt_flags) > 1:
            raise SteerlineError("give only one of --text-column, --messages-column and --template")
        choice_flags = [flag for flag in (self.choice_columns, self.choice_id_columns, self.names_sides) if flag]
        if len(choice_flags) > 1:
            raise SteerlineError("give only one of --choice-columns, --choice-id-columns and the two sides' columns")
        for columns in (self.choice_columns, self.choice_id_columns):
            if isinstance(columns, str) or len(set(map(column_name, columns))) < len(columns):
                raise SteerlineError(f"the choices' columns must be a list of different names, not {columns!r:.60}")

    @property
    def named_columns(self) -> list[str]:
        """Returns the columns that a flag names as the prompt. No other column is then a part of it."""
        if self.template is not None:
            return Template(self.template).columns
        return [name for name in (self.text_column, self.messages_column) if name is not None]

    @property
    def names_sides(self) -> bool:
        return bool(self.positive_column or self.negative_column)

    @property
    def side_columns(self) -> tuple[str, str]:
        return column_name(self.positive_column or "positive"), column_name(self.negative_column or "negative")

    def tables(self, inputs: Sequence[Input], size: int | None) -> Iterator[UserTable]:
        """Yields every row, whatever `sample` is: in blocks of `size`, or for None in one."""
        for table in read_tables(inputs, self._expected_columns(), self.encoding, self.field, size, self.stdin_format):
            for name in self.ignore_column:
                if column_name(name) not in table.columns:  # one that is there may hold anything
                    table.require(name)
            yield table

    def sampled(self, table: UserTable, is_empty: Callable[[int], bool]) -> UserTable:
        """Applies --sample. Under --skip-empty, a row whose index `is_empty` does not count towards it."""
        if self.sample is None:
            return table
        counted = [not (self.skip_empty and is_empty(index)) for index in range(len(table.rows))]
        return table.sample(self.sample, self.sample_seed, counted)

    def ignores(self, column: str) -> bool:
        return column in map(column_name, self.ignore_column)

    def reads(self, table: UserTable, column: str) -> bool:
        """Tells whether the table has this column, and --ignore-column has not taken away the meaning of its name."""
        return column in table.columns and not self.ignores(column)

    def optional_column(self, table: UserTable, name: str) -> list[object]:
        """Returns the cells of a column that has a meaning by its name, or None for each row if it is not read."""
        return table.column(name) if self.reads(table, name) else [None] * len(table.rows)

    @overload
    def unescaped(self, cell: str) -> str: ...

    @overload
    def unescaped(self, cell: object) -> object: ...

    def unescaped(self, cell: object) -> object:
        """Applies --escapes to a cell that is text, and returns any other as it is."""
        return unescape(cell) if self.escapes and isinstance(cell, str) else cell

    def warn_of_texts(self, table: UserTable, cells: Sequence[object]) -> None:
        """Points out what a column of texts may hold by mistake."""
        warn_of_unseen(table, cells)
        if not self.escapes:
            warn_of_escapes(table, cells)

    def prompt(self, text: str | None, messages: Conversation, **unchecked: Any) -> Prompt:
        """Applies --chat and --system. `unchecked` are Prompt's other fields as the cells hold them; it checks them."""
        if self.chat and text:
            messages = as_conversation(text)
            text = None
        if self.system and not messages:
            raise SteerlineError("--system adds a message to a conversation, so it needs messages (or --chat)")
        if self.system and not has_system(messages):
            messages = [{"role": "system", "content": self.system}, *messages]
        prompt = Prompt(text, messages=messages, **unchecked)
        check_characters([prompt.text, prompt.messages, prompt.prefill, prompt.id, prompt.choices])
        return prompt

    def _expected_columns(self) -> list[str]:
        """Returns the names by which a header is told from a title above it."""
        prompt_columns = self.named_columns or ["text", *LIST_COLUMNS]
        expected = [*prompt_columns, *self.choice_columns, *self.choice_id_columns]
        if self.pairs or self.names_sides:
            expected.extend(self.side_columns)
        return expected
