"""From a user's table to prompts."""

from collections.abc import Iterator, Sequence

from steerline_data.errors import error_context
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.inputs import Input
from steerline_data.readers.prompts.choices import ChoiceColumns
from steerline_data.readers.prompts.pairs import PairColumns, is_scored_as_pairs, read_questions
from steerline_data.readers.prompts.prompt_columns import PromptColumns, check_used, read_ids, read_prefills, read_spans
from steerline_data.readers.prompts.prompt_format import PromptFormat


def read_prompt_table(inputs: Sequence[Input], form: PromptFormat) -> UserTable:
    """Returns the rows that are to be prompts: all of them, or the sample."""
    [table] = form.tables(inputs, None)
    return table if form.sample is None else form.sampled(table, _empty_rows(table, form))


def read_prompt_blocks(inputs: Sequence[Input], form: PromptFormat, size: int | None) -> Iterator[UserTable]:
    """`read_prompt_table`, as it goes. A sample needs all of the rows first."""
    if form.sample is None:
        yield from form.tables(inputs, size)
    else:
        yield read_prompt_table(inputs, form)


def read_prompts(table: UserTable, form: PromptFormat) -> list[Prompt | EmptyRow]:
    if is_scored_as_pairs(table, form):
        return read_questions(table, form)
    columns = PromptColumns(table, form)
    prefills = read_prefills(table, form)
    choice_columns = ChoiceColumns(table, form)
    spans = read_spans(table, form)
    prompts: list[Prompt | EmptyRow] = []
    conversations = []
    for index, identifier in enumerate(read_ids(table, form)):
        if form.skip_empty and (columns.is_empty(index) or choice_columns.is_empty(index)):
            prompts.append(EmptyRow(identifier))
            continue
        with error_context(table.where(index)):
            text, messages, token_ids = columns.content(index)
            if token_ids:
                columns.check_token_spans(index, spans[index])
            choices, values = choice_columns.of_row(index)
            own = {"id": identifier, "choices": choices, "values": values, "spans": spans[index]}
            prompts.append(form.prompt(text, messages, prefills[index], token_ids=token_ids, **own))
            conversations.append(messages)
    check_used(table, form, conversations)
    form.warn_of_texts(table, columns.texts)
    choice_columns.warn_of_joined_words(prompts)
    return prompts


def _empty_rows(table: UserTable, form: PromptFormat) -> list[bool]:
    if is_scored_as_pairs(table, form):
        return PairColumns(table, form).empty
    columns = PromptColumns(table, form)
    choice_columns = ChoiceColumns(table, form)
    return [columns.is_empty(index) or choice_columns.is_empty(index) for index in range(len(table.rows))]
