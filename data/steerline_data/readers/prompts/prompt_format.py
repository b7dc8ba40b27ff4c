"""How a user's table is to be read: the command's flags, and the SDK's keywords of the same names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Prompt
from steerline_data.readers.formats.cells import check_characters
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.headers import column_name
from steerline_data.readers.formats.inputs import Input
from steerline_data.readers.formats.json_files import LIST_COLUMNS
from steerline_data.readers.formats.tables import read_tables
from steerline_data.readers.prompts.conversations import Message, has_system
from steerline_data.readers.prompts.escapes import unescape, warn_of_escapes
from steerline_data.readers.prompts.templates import Template
from steerline_data.readers.prompts.unseen import warn_of_unseen

EMPTY_ADVICE = "give --skip-empty to leave such rows out"


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """The command's flags of the same names."""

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
    scored: bool = False  # else columns named choices and values are not ours to read
    pairs: bool = False  # whether columns named positive and negative are the sides of a pair

    def __post_init__(self) -> None:
        if sum(source is not None for source in (self.text_column, self.messages_column, self.template)) > 1:
            raise SteerlineError("give only one of --text-column, --messages-column and --template")
        if bool(self.choice_columns) + bool(self.choice_id_columns) + self.names_sides > 1:
            raise SteerlineError("give only one of --choice-columns, --choice-id-columns and the two sides' columns")
        for columns in (self.choice_columns, self.choice_id_columns):
            if isinstance(columns, str) or len(set(map(column_name, columns))) < len(columns):
                raise SteerlineError(f"the choices' columns must be a list of different names, not {columns!r:.60}")

    @property
    def named_columns(self) -> list[str]:
        """Those that a flag names as the prompt, which is then the whole of it, whatever else the file holds."""
        if self.template is not None:
            return Template(self.template).columns
        return [name for name in (self.text_column, self.messages_column) if name is not None]

    @property
    def names_sides(self) -> bool:
        return bool(self.positive_column or self.negative_column)

    @property
    def side_columns(self) -> list[str]:
        return [column_name(self.positive_column or "positive"), column_name(self.negative_column or "negative")]

    def tables(self, inputs: Sequence[Input], size: int | None) -> Iterator[UserTable]:
        """Yields every row, whatever `sample` is: in blocks of `size`, or for None in one."""
        expected = self.named_columns or ["text", *LIST_COLUMNS]
        expected += [*self.choice_columns, *self.choice_id_columns]
        if self.pairs or self.names_sides:
            expected += self.side_columns
        for table in read_tables(inputs, expected, self.encoding, self.field, size, self.stdin_format):
            table.require(*(name for name in self.ignore_column if column_name(name) not in table.columns))
            yield table

    def sampled(self, table: UserTable, empty: Sequence[bool]) -> UserTable:
        if self.sample is None:
            return table
        return table.sample(self.sample, self.sample_seed, [not (self.skip_empty and one) for one in empty])

    def reads(self, table: UserTable, column: str) -> bool:
        """Whether the table has this column, which has a meaning by its name alone."""
        return column in table.columns and column not in map(column_name, self.ignore_column)

    def optional_column(self, table: UserTable, name: str) -> list[Any]:
        return table.column(name) if self.reads(table, name) else [None] * len(table.rows)

    def text(self, cell: Any) -> Any:
        """Applies --escapes to a cell that is text, and returns any other as it is."""
        return unescape(cell) if self.escapes and isinstance(cell, str) else cell

    def warn_of_texts(self, table: UserTable, cells: Sequence[object]) -> None:
        """Points out what a column of texts may hold by mistake."""
        warn_of_unseen(table, cells)
        if not self.escapes:
            warn_of_escapes(table, cells)

    def prompt(self, text: Any, messages: list[Message], prefill: Any, **rest: Any) -> Prompt:
        """Applies --chat and --system."""
        if self.chat and text and isinstance(text, str):
            text, messages = None, [{"role": "user", "content": text}]
        if self.system and not messages:
            raise SteerlineError("--system adds a message to a conversation, so it needs messages (or --chat)")
        if self.system and not has_system(messages):
            messages = [{"role": "system", "content": self.system}, *messages]
        prompt = Prompt(text, messages=messages, prefill=prefill, **rest)
        check_characters([prompt.text, prompt.messages, prompt.prefill, prompt.id, prompt.choices])
        return prompt
