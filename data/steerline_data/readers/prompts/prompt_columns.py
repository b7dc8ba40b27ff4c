"""The columns of a table that make up a prompt: its text, messages or token ids, its id, prefill and spans."""

import re
from collections.abc import Mapping
from typing import Any

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.cells import is_blank, list_cell
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.prompts.conversations import Message, has_system, is_copy, read_messages
from steerline_data.readers.prompts.prompt_format import EMPTY_ADVICE, PromptFormat
from steerline_data.readers.prompts.templates import Template
from steerline_data.tokenized import without_padding

PROMPT_COLUMNS = ("text", "messages", "conversations", "token_ids")
_OFFSETS = re.compile(r"\s*\[\s*(\d{1,9})\s*,\s*(\d{1,9})\s*\]\s*")


class PromptColumns:
    """The columns of a table that make up its prompts."""

    def __init__(self, table: UserTable, form: PromptFormat) -> None:
        self._form = form
        self._sources = _sources(table, form)
        self._systems = form.optional_column(table, "system")
        self._masks = form.optional_column(table, "attention_mask")
        # The cells that are text, as the file has them.
        self.texts = self._sources.get("text", []) if form.template is None else []

    def is_empty(self, index: int) -> bool:
        return all(is_blank(cells[index]) for cells in self._sources.values())

    def content(self, index: int) -> tuple[Any, list[Message], Any]:
        """The row's text, messages and token ids, of which one is filled."""
        cells = {name: column[index] for name, column in self._sources.items()}
        text = cells.get("text")
        if self._form.template is None:  # a template has applied --escapes to its cells
            text = self._form.text(text)
        token_ids = self._unpadded(list_cell(cells.get("token_ids"), "token_ids"), index)
        if not isinstance(text, str | None):
            advice = "--messages-column" if isinstance(text, list) else "--template '{COLUMN}', or a dotted path"
            raise SteerlineError(f"prompts must be strings, and this one is {text!r:.60}; try {advice}")
        messages, conversations = (
            read_messages(cells.get(name), name, self._systems[index]) for name in ("messages", "conversations")
        )
        forms = {"text": text, "messages": messages, "conversations": conversations, "token_ids": token_ids}
        messages = messages or conversations
        if text and is_copy(text, messages):
            text = forms["text"] = None
        if len(filled := [name for name, value in forms.items() if value]) > 1:
            raise SteerlineError(
                f"both its {filled[0]!r} and its {filled[1]!r} hold a prompt; "
                "choose with --text-column, --messages-column or --ignore-column"
            )
        if not filled:
            raise SteerlineError(f"the prompt is empty; {EMPTY_ADVICE}")
        return text, messages, token_ids

    def check_token_spans(self, index: int, spans: Mapping[str, Any]) -> None:
        """Refuses spans of token ids that were padded on the left, since they may or may not count the pads."""
        if not spans or is_blank(self._masks[index]):
            return
        if not list_cell(self._masks[index], "attention_mask")[0]:
            raise SteerlineError(
                f"its token ids are padded on the left, and its span {next(iter(spans))!r} may or may not count the "
                "pads; give the ids without them, and count from the first real token"
            )

    def _unpadded(self, token_ids: Any, index: int) -> Any:
        if not token_ids or is_blank(self._masks[index]):
            return token_ids
        mask = list_cell(self._masks[index], "attention_mask")
        if not isinstance(token_ids, list) or not isinstance(mask, list):
            raise SteerlineError("its token ids and its attention_mask must be lists")
        return without_padding(token_ids, mask)


def _sources(table: UserTable, form: PromptFormat) -> dict[str, list[Any]]:
    """Returns the cells of each column that may hold the prompt, under that column's default name."""
    hint = "; name the one that holds the prompts with --text-column or --messages-column"
    if form.template is not None:
        return {"text": Template(form.template).fill(table, form.text)}
    if form.text_column is not None:
        return {"text": table.column(form.text_column, hint)}
    if form.messages_column is not None:
        return {"messages": table.column(form.messages_column, hint)}
    if found := {name: table.column(name) for name in PROMPT_COLUMNS if form.reads(table, name)}:
        return found
    if form.reads(table, "input_ids"):  # a tokenised data set often keeps its texts, which then come first
        return {"token_ids": table.column("input_ids")}
    if form.scored and not form.pairs and set(form.side_columns) <= set(table.columns):
        hint += ". To score pairs on their own answers, give no --choices; sl.read_prompts takes pairs=True"
    table.require("text", hint=hint)
    raise SteerlineError(f"the column 'text' is ignored{hint}")


def check_used(table: UserTable, form: PromptFormat, conversations: list[list[Message]]) -> None:
    """What the flags and the file give must reach some prompt. Takes each prompt's messages before --system."""
    if not conversations and not table.more and not table.later:
        raise SteerlineError(f"{table.paths[0]}: every row is empty")
    if form.system and conversations and not table.later and all(map(has_system, conversations)):
        raise SteerlineError("every conversation has a system message of its own, so none would use --system")
    if any(conversations) and not all(map(is_blank, form.optional_column(table, "tools"))):
        raise SteerlineError(
            f"{table.paths[0]}: a column of tools does not reach the chat template; give --ignore-column tools "
            "and, if the prompts should have them, --template-option tools=JSON"
        )


def read_ids(table: UserTable, form: PromptFormat) -> list[str]:
    if not form.id_column and not form.reads(table, "id"):
        return [str(number) for number in table.numbers]
    column = form.id_column or "id"
    seen: dict[str, int] = {}
    for index, cell in enumerate(table.column(column)):
        if is_blank(cell):
            raise SteerlineError(f"{table.where(index)}: its {column!r} is empty; give every row an id, or none")
        if (first := seen.setdefault(str(cell).strip(), index)) != index:
            raise SteerlineError(
                f"{table.where(index)}: id {str(cell).strip()!r:.80} is also used at {table.where(first)}; "
                "name another --id-column, or number the rows with --ignore-column id"
            )
    return list(seen)


def read_prefills(table: UserTable, form: PromptFormat) -> list[Any]:
    own = [form.text(cell) for cell in form.optional_column(table, "prefill")]
    if form.prefill and not table.later and all(own) and form.prefill not in own:
        raise SteerlineError(
            "every row has its own prefill, so none would use --prefill; add --ignore-column prefill, or leave it out"
        )
    return [cell or form.prefill for cell in own]


def read_spans(table: UserTable, form: PromptFormat) -> list[dict[str, Any]]:
    """For each row. A cell holds the span's text, or its start and stop as a list."""
    columns = {name: table.column(column or name) for name, _, column in (one.partition("=") for one in form.span)}
    spans: list[dict[str, Any]] = [{} for _ in table.rows]
    for name, cells in columns.items():
        for own, cell in zip(spans, cells, strict=True):
            if is_blank(cell):
                continue
            if table.untyped and (offsets := _OFFSETS.fullmatch(str(cell))):
                own[name] = tuple(map(int, offsets.groups()))
            else:
                own[name] = str(cell) if type(cell) is int else form.text(cell)
    return spans
