"""From a user's table to prompts."""

from collections.abc import Iterator, Sequence

from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.inputs import Input
from steerline_data.readers.prompts.choices import ChoiceColumns
from steerline_data.readers.prompts.pair_columns import PairColumns
from steerline_data.readers.prompts.prompt_columns import PromptColumns
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.questions import is_scored_as_pairs, read_questions
from steerline_data.readers.prompts.replies import holds_replies, read_replies
from steerline_data.readers.prompts.rows import CommonCells, ConvertedRow, read_rows


def read_prompt_table(inputs: Sequence[Input], form: PromptFormat) -> UserTable:
    """Returns the rows that are to be prompts: all of them, or the sample."""
    [table] = form.tables(inputs, None)
    if form.sample is None:
        return table
    columns = PairColumns(table, form) if is_scored_as_pairs(table, form) else _PromptRows(table, form)
    return form.sampled(table, columns.is_empty)


def read_prompt_blocks(inputs: Sequence[Input], form: PromptFormat, size: int | None) -> Iterator[UserTable]:
    """Yields the rows of `read_prompt_table` in blocks of `size`. A sample needs all rows first, and is one block."""
    if form.sample is None:
        yield from form.tables(inputs, size)
    else:
        yield read_prompt_table(inputs, form)


def read_prompts(table: UserTable, form: PromptFormat) -> list[Prompt | EmptyRow]:
    """Returns a prompt for each row, or an EmptyRow for one that --skip-empty leaves out."""
    if holds_replies(table, form):
        return read_replies(table, form)
    if is_scored_as_pairs(table, form):
        return read_questions(table, form)
    rows = _PromptRows(table, form)
    prompts = read_rows(table, form, rows.is_empty, rows.convert)
    rows.columns.warn_of_texts()
    rows.choice_columns.warn_of_joined_words(prompts)
    return prompts


class _PromptRows:
    """A table with one prompt in each row, and perhaps the row's own choices."""

    def __init__(self, table: UserTable, form: PromptFormat) -> None:
        self._form = form
        self.columns = PromptColumns(table, form)
        self.choice_columns = ChoiceColumns(table, form)

    def is_empty(self, index: int) -> bool:
        return self.columns.is_empty(index) or self.choice_columns.is_empty(index)

    def convert(self, row: CommonCells) -> ConvertedRow[Prompt]:
        content = self.columns.content(row.index)
        if content.token_ids:
            self.columns.check_token_spans(row.index, row.spans)
        prompt = self._form.prompt(
            content.text,
            content.messages,
            token_ids=content.token_ids,
            prefill=row.prefill,
            id=row.id,
            choices=self.choice_columns.choices(row.index),
            values=self.choice_columns.values(row.index),
            spans=row.spans,
        )
        return ConvertedRow(prompt, [content.messages])
