"""The columns of a table that hold a prompt's content: its text, its messages or its token ids."""

from collections.abc import Collection
from typing import NamedTuple

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.cells import is_blank, list_cell
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.prompts.conversations import Conversation, is_copy, read_messages
from steerline_data.readers.prompts.prompt_format import EMPTY_ADVICE, PromptFormat
from steerline_data.readers.prompts.templates import Template
from steerline_data.tokenized import without_padding

PROMPT_COLUMNS = ("text", "messages", "conversations", "token_ids")


class Content(NamedTuple):
    """A row's prompt, in which just one of these is filled."""

    text: str | None
    messages: Conversation
    token_ids: object  # `Prompt` checks them


class PromptColumns:
    """Reads the content of each row's prompt."""

    def __init__(self, table: UserTable, form: PromptFormat) -> None:
        self._table = table
        self._form = form
        self._columns = _content_columns(table, form)
        self._systems = form.optional_column(table, "system")
        self._masks = form.optional_column(table, "attention_mask")

    def is_empty(self, index: int) -> bool:
        return all(is_blank(cells[index]) for cells in self._columns.values())

    def content(self, index: int) -> Content:
        """Returns the row's prompt, and refuses a row that has none, or several."""
        token_ids = self._token_ids(index)
        text = self._text(index)
        messages = self._messages("messages", index)
        sharegpt_messages = self._messages("conversations", index)
        conversation = messages or sharegpt_messages
        if text and conversation and is_copy(text, conversation):
            text = None

        by_column = {"text": text, "messages": messages, "conversations": sharegpt_messages, "token_ids": token_ids}
        filled = [name for name, value in by_column.items() if value]
        if not filled:
            raise SteerlineError(f"the prompt is empty; {EMPTY_ADVICE}")
        if len(filled) > 1:
            raise SteerlineError(
                f"both its {filled[0]!r} and its {filled[1]!r} hold a prompt; "
                "choose with --text-column, --messages-column or --ignore-column"
            )
        return Content(text, conversation, token_ids)

    def check_token_spans(self, index: int, span_names: Collection[str]) -> None:
        """Refuses spans of token ids that were padded on the left, since they may or may not count the pads."""
        if not span_names or is_blank(self._masks[index]):
            return
        mask = list_cell(self._masks[index], "attention_mask")
        if isinstance(mask, list) and not mask[0]:
            raise SteerlineError(
                f"its token ids are padded on the left, and its span {next(iter(span_names))!r} may or may not count "
                "the pads; give the ids without them, and count from the first real token"
            )

    def warn_of_texts(self) -> None:
        """Points out what the texts may hold by mistake, if they are the file's own cells."""
        if self._form.template is None and "text" in self._columns:
            self._form.warn_of_texts(self._table, self._columns["text"])

    def _text(self, index: int) -> str | None:
        if "text" not in self._columns:
            return None
        cell = self._columns["text"][index]
        if not isinstance(cell, str | None):
            advice = "--messages-column" if isinstance(cell, list) else "--template '{COLUMN}', or a dotted path"
            raise SteerlineError(f"prompts must be strings, and this one is {cell!r:.60}; try {advice}")
        if cell is None or self._form.template is not None:  # a template has applied --escapes to its cells
            return cell
        return self._form.unescaped(cell)

    def _messages(self, column: str, index: int) -> Conversation:
        if column not in self._columns:
            return []
        return read_messages(self._columns[column][index], column, self._systems[index])

    def _token_ids(self, index: int) -> object:
        """Returns the row's token ids, less those that its attention mask marks as padding."""
        if "token_ids" not in self._columns:
            return []
        token_ids = list_cell(self._columns["token_ids"][index], "token_ids")
        if not token_ids or is_blank(self._masks[index]):
            return token_ids
        mask = list_cell(self._masks[index], "attention_mask")
        if not isinstance(token_ids, list) or not isinstance(mask, list):
            raise SteerlineError("its token ids and its attention_mask must be lists")
        return without_padding(token_ids, mask)


def _content_columns(table: UserTable, form: PromptFormat) -> dict[str, list[object]]:
    """Returns the cells of each column that may hold the prompt, under that column's name in PROMPT_COLUMNS."""
    hint = "; name the one that holds the prompts with --text-column or --messages-column"
    if form.template is not None:
        return {"text": list(Template(form.template).fill(table, form.unescaped))}
    if form.text_column is not None:
        return {"text": table.column(form.text_column, hint)}
    if form.messages_column is not None:
        return {"messages": table.column(form.messages_column, hint)}
    if usual := [name for name in PROMPT_COLUMNS if form.reads(table, name)]:
        return {name: table.column(name) for name in usual}
    if form.reads(table, "input_ids"):  # a tokenised data set often keeps its texts, which then come first
        return {"token_ids": table.column("input_ids")}
    has_sides = all(name in table.columns for name in form.side_columns)
    if has_sides and form.scored and not form.pairs:
        hint += ". To score pairs on their own answers, give no --choices; sl.read_prompts takes pairs=True"
    table.require("text", hint=hint)
    raise SteerlineError(f"the column 'text' is ignored{hint}")
