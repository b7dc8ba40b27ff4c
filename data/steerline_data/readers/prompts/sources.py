"""The column of a table that holds each prompt's source, for a patch."""

from collections.abc import Sequence
from dataclasses import replace

from steerline_data.errors import error_context
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.reader import read_prompts


def read_sources(table: UserTable, form: PromptFormat, column: str, spans: Sequence[str]) -> list[Prompt | EmptyRow]:
    """Read as the prompts are. `spans` take the place of the format's of the same names."""
    chats = form.messages_column is not None or any(isinstance(cell, list) for cell in table.column(column))
    text, messages = (None, column) if chats else (column, None)
    own = replace(form, text_column=text, messages_column=messages, template=None, span=[*form.span, *spans])
    with error_context("the sources"):
        return read_prompts(table, replace(own, scored=False))
