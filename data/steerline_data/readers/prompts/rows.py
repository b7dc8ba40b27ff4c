"""The loop over a table's rows, and the columns that every kind of row may have: an id, a prefill and spans."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from steerline_data.errors import SteerlineError, error_context
from steerline_data.prompt import EmptyRow
from steerline_data.readers.formats.cells import is_blank
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.prompts.conversations import Conversation, has_system
from steerline_data.readers.prompts.prompt_format import PromptFormat

Result = TypeVar("Result")  # what a row becomes: a prompt, or a pair of them
_OFFSETS = re.compile(r"\s*\[\s*(?P<start>\d{1,9})\s*,\s*(?P<stop>\d{1,9})\s*\]\s*")


@dataclass(slots=True)
class CommonCells:
    """What a row gives to its prompts, whatever they are made of. `Prompt` checks the prefill and the spans."""

    index: int  # in the table
    id: str
    prefill: object
    spans: dict[str, object]


@dataclass(slots=True)
class ConvertedRow(Generic[Result]):
    result: Result
    conversations: list[Conversation]  # each prompt's messages before --chat and --system; empty for a text


def read_rows(
    table: UserTable,
    form: PromptFormat,
    is_empty: Callable[[int], bool],
    convert: Callable[[CommonCells], ConvertedRow[Result]],
) -> list[Result | EmptyRow]:
    """Returns what `convert` makes of each row, and puts the row's file and line in front of its errors.

    Under --skip-empty, an EmptyRow stands for each row whose index `is_empty`.
    """
    prefills = _read_prefills(table, form)
    spans = _read_spans(table, form)
    ids = _read_ids(table, form)
    results: list[Result | EmptyRow] = []
    conversations: list[Conversation] = []
    for index, row_id in enumerate(ids):
        if form.skip_empty and is_empty(index):
            results.append(EmptyRow(row_id))
            continue
        with error_context(table.where(index)):
            converted = convert(CommonCells(index, row_id, prefills[index], spans[index]))
        results.append(converted.result)
        conversations.extend(converted.conversations)
    _check_used(table, form, conversations)
    return results


def _read_ids(table: UserTable, form: PromptFormat) -> list[str]:
    """Returns each row's id, which without a column of them is its number."""
    if not form.id_column and not form.reads(table, "id"):
        return [str(number) for number in table.numbers]
    column = form.id_column or "id"
    index_of_id: dict[str, int] = {}
    for index, cell in enumerate(table.column(column)):
        if is_blank(cell):
            raise SteerlineError(f"{table.where(index)}: its {column!r} is empty; give every row an id, or none")
        row_id = str(cell).strip()
        if row_id in index_of_id:
            raise SteerlineError(
                f"{table.where(index)}: id {row_id!r:.80} is also used at {table.where(index_of_id[row_id])}; "
                "name another --id-column, or number the rows with --ignore-column id"
            )
        index_of_id[row_id] = index
    return list(index_of_id)


def _read_prefills(table: UserTable, form: PromptFormat) -> list[object]:
    """Returns each row's own prefill, or else that of --prefill."""
    cells = [form.unescaped(cell) for cell in form.optional_column(table, "prefill")]
    if form.prefill and not table.later and all(cells) and form.prefill not in cells:
        raise SteerlineError(
            "every row has its own prefill, so none would use --prefill; add --ignore-column prefill, or leave it out"
        )
    return [cell or form.prefill for cell in cells]


def _read_spans(table: UserTable, form: PromptFormat) -> list[dict[str, object]]:
    """Returns each row's spans by name."""
    cells_by_name = {}
    for flag in form.span:  # of two with one name, the later counts
        name, _, column = flag.partition("=")
        cells_by_name[name] = table.column(column or name)
    spans: list[dict[str, object]] = [{} for _ in table.rows]
    for name, cells in cells_by_name.items():
        for row_spans, cell in zip(spans, cells, strict=True):
            if not is_blank(cell):
                row_spans[name] = _span(cell, table, form)
    return spans


def _span(cell: object, table: UserTable, form: PromptFormat) -> object:
    """Returns the span in a cell, which holds its text, or its start and stop as a list."""
    if table.untyped and (offsets := _OFFSETS.fullmatch(str(cell))):
        return int(offsets["start"]), int(offsets["stop"])
    if type(cell) is int:  # a number that stands in the prompt
        return str(cell)
    return form.unescaped(cell)


def _check_used(table: UserTable, form: PromptFormat, conversations: Sequence[Conversation]) -> None:
    """Refuses what the flags or the file give, if it reaches no prompt. Each prompt has an entry in `conversations`."""
    is_whole_input = not table.more and not table.later
    if is_whole_input and not conversations:
        raise SteerlineError(f"{table.paths[0]}: every row is empty")
    if form.system and conversations and not table.later and all(map(has_system, conversations)):
        raise SteerlineError("every conversation has a system message of its own, so none would use --system")
    if any(conversations) and not all(map(is_blank, form.optional_column(table, "tools"))):
        raise SteerlineError(
            f"{table.paths[0]}: a column of tools does not reach the chat template; give --ignore-column tools "
            "and, if the prompts should have them, --template-option tools=JSON"
        )
