"""From a table with a positive and a negative column to pairs of prompts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.readers.formats.inputs import Input
from steerline_data.readers.prompts.conversations import Conversation, as_conversation
from steerline_data.readers.prompts.pair_columns import PairColumns, Side
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.rows import CommonCells, ConvertedRow, read_rows
from steerline_data.readers.prompts.spacing import space_between


class _JoinedSide(NamedTuple):
    """A side's question and answer as one prompt, which is either text or messages."""

    text: str | None
    messages: Conversation
    prefill: object


def read_pairs(inputs: Sequence[Input], form: PromptFormat) -> list[tuple[Prompt, Prompt] | EmptyRow]:
    """Returns each row's positive and negative prompt. A side is a whole prompt, or the answer to the row's prompt."""
    [table] = replace(form, pairs=True).tables(inputs, None)
    if form.sample is not None:
        table = form.sampled(table, PairColumns(table, form).is_empty)
    columns = PairColumns(table, form)

    def convert(row: CommonCells) -> ConvertedRow[tuple[Prompt, Prompt]]:
        sides = [_joined(side, row.prefill, form.chat) for side in columns.sides(row.index)]
        positive, negative = (
            form.prompt(side.text, side.messages, prefill=side.prefill, spans=row.spans) for side in sides
        )
        return ConvertedRow((positive, negative), [side.messages for side in sides])

    pairs = read_rows(table, form, columns.is_empty, convert)
    columns.warn_of_texts()
    return pairs


def _joined(side: Side, prefill: object, chat: bool) -> _JoinedSide:
    question, answer = side
    if isinstance(answer, list):
        return _JoinedSide(None, [*as_conversation(question), *answer], prefill)
    if not question:
        return _JoinedSide(answer, [], prefill)
    if isinstance(question, str) and not chat:
        return _JoinedSide(question + space_between(question, answer) + answer, [], prefill)
    # As a prefill, the answer keeps its own spaces and is the last thing read: a template would trim it and close it.
    if isinstance(prefill, str):  # Prompt refuses any other
        prefill += space_between(prefill, answer) + answer
    if isinstance(question, str):
        return _JoinedSide(question, [], prefill)
    return _JoinedSide(None, question, prefill)
