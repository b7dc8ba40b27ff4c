"""The table of `complete` as prompts: each row is its prompt's tokens, with the generated tokens as its reply."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

from steerline_data import schemas
from steerline_data.errors import SteerlineError
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.readers.formats.cells import is_blank, list_cell
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.headers import column_name
from steerline_data.readers.prompts.choices import ChoiceColumns
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.rows import CommonCells, ConvertedRow, read_rows

_OF_THE_PROMPT = ("prompt_ids", "prefill_tokens")
_ALWAYS_KEPT = ("id", "case", "sample")
# The columns that get `reply_` when they travel on, since the next call's table may have its own of the same names.
# `question` keeps its name: if the next call is `complete`, a label takes the place of that column.
_RENAMED = set(schemas.generations(monitored=True, cases=True, sampled=True).names) - {"question"}
_TEXT_ALONE = "read the replies alone with --text-column text --ignore-column id"
_NO_PROMPTS = (
    "an earlier Steerline wrote it, a label took the place of its prompt_ids or prefill_tokens, or its prefill's "
    f"tokens could not be found without a tokenizer.json; generate it again, or {_TEXT_ALONE}"
)


def holds_replies(table: UserTable, form: PromptFormat) -> bool:
    """Tells whether the table is one of `complete`, and no flag asks for only one of its columns."""
    if form.named_columns or form.ignores("text") or not form.reads(table, "token_ids"):
        return False
    if _has_prompts(table):
        return not any(map(form.ignores, _OF_THE_PROMPT))
    # It may be one that lacks its prompts. No table of prompts has a row with both a text and token ids.
    if "finish_reason" not in table.columns or "text" not in table.columns:
        return False
    cells = zip(table.column("text"), table.column("token_ids"), strict=True)
    return any(not is_blank(text) and not is_blank(token_ids) for text, token_ids in cells)


def _has_prompts(table: UserTable) -> bool:
    return all(name in table.columns for name in _OF_THE_PROMPT)


def read_replies(table: UserTable, form: PromptFormat) -> list[Prompt | EmptyRow]:
    """Returns a prompt for each row, or an EmptyRow for one in which no token was generated.

    The table's ids repeat for each case and sample, so the rows are numbered unless --id-column names a column.
    """
    if not _has_prompts(table):
        raise SteerlineError(f"{table.paths[0]} holds generated texts without their prompts: {_NO_PROMPTS}")
    if form.chat or form.system or form.prefill:
        raise SteerlineError(
            f"{table.paths[0]} holds generated texts with their prompts' tokens, which --chat, --system and --prefill "
            f"cannot change; leave them out, or {_TEXT_ALONE}"
        )
    contexts = table.column("prompt_ids")
    replies = table.column("token_ids")
    prefills = table.column("prefill_tokens")
    choice_columns = ChoiceColumns(table, form)

    def convert(row: CommonCells) -> ConvertedRow[Prompt]:
        prompt = _with_reply(contexts[row.index], prefills[row.index], replies[row.index])
        prompt = form.prompt(
            None,
            [],
            token_ids=prompt.token_ids,
            id=row.id,
            choices=choice_columns.choices(row.index),
            values=choice_columns.values(row.index),
            spans={**prompt.spans, **row.spans},
        )
        return ConvertedRow(prompt, conversations=[[]])  # one prompt, which has no messages

    def has_no_reply(index: int) -> bool:
        return is_blank(replies[index])

    numbered = replace(form, ignore_column=[*form.ignore_column, "id"], skip_empty=True)
    rows = read_rows(table, numbered, has_no_reply, convert)
    empty = [index for index, row in enumerate(rows) if isinstance(row, EmptyRow)]
    if empty and not form.skip_empty:
        warnings.warn(
            f"{table.where(empty[0])} has no generated token; such rows are left out, {len(empty):,} in all",
            stacklevel=1,
        )
    return rows


def reply_labels(table: UserTable, kept: Mapping[str, list[object]]) -> dict[str, list[object]]:
    """Returns each row's id, case and sample, and the `kept` columns. Those of `complete` itself get `reply_`."""
    always = {name: table.column(name) for name in _ALWAYS_KEPT if name in table.columns}
    labels = {}
    for name, cells in {**always, **kept}.items():
        label = f"reply_{column_name(name)}" if column_name(name) in _RENAMED else name
        labels[label] = cells
    return labels


def _with_reply(context_cell: object, prefill_cell: object, reply_cell: object) -> Prompt:
    """Returns the prompt that a row's `prompt_ids`, `prefill_tokens` and `token_ids` make."""
    if is_blank(context_cell) or is_blank(prefill_cell):
        raise SteerlineError(f"its table lacks its prompt: {_NO_PROMPTS}")
    context = list_cell(context_cell, "prompt_ids")
    reply = list_cell(reply_cell, "token_ids")
    if not isinstance(context, list) or not isinstance(reply, list):
        raise SteerlineError("its prompt_ids and its token_ids must be lists of token ids")
    prefill_text = str(prefill_cell).strip().removesuffix(".0")  # pandas writes whole numbers so, after a join
    if not prefill_text.isdecimal() or int(prefill_text) > len(context):
        raise SteerlineError(f"its prefill_tokens must be from 0 to {len(context)}, not {prefill_cell!r:.40}")
    spans = {"reply": (len(context), len(context) + len(reply))}
    if prefill_tokens := int(prefill_text):
        spans["prefill"] = (len(context) - prefill_tokens, len(context))
    return Prompt(token_ids=context + reply, spans=spans)
