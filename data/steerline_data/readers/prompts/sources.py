"""The column of a table that holds each prompt's source, for a patch."""

from collections.abc import Sequence
from dataclasses import replace

from steerline_data.errors import error_context
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.reader import read_prompts


def read_sources(table: UserTable, form: PromptFormat, column: str, spans: Sequence[str]) -> list[Prompt | EmptyRow]:
    """Returns each row's source, read as its prompt is. `spans` take the place of the format's of the same names."""
    holds_messages = form.messages_column is not None or any(isinstance(cell, list) for cell in table.column(column))
    source_form = replace(
        form,
        text_column=None if holds_messages else column,
        messages_column=column if holds_messages else None,
        template=None,
        span=[*form.span, *spans],
        scored=False,
    )
    with error_context("the sources"):
        return read_prompts(table, source_form)
