"""A call of the SDK, held as data. The page runs it, and `snippets.py` writes the very same call as code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import steerline as sl

Row = dict[str, object]  # of a prompt file


@dataclass(frozen=True)
class Call:
    """`model.method(*arguments, **keywords)`. The command has a flag for each keyword."""

    method: str
    arguments: Sequence[Any]  # the types of these two differ from one method to the next
    keywords: Mapping[str, Any]


@dataclass(frozen=True)
class Recipe:
    """All that is needed to make something on the screen again, in Python or in a shell."""

    title: str
    call: Call
    printing: str  # Python that prints what the call gave, which it knows as `result`
    command: Sequence[str]  # the words after `steerline`, less the keywords' flags and the model's
    rows: Sequence[Row] = ()  # the command's prompts, which it reads from standard input
    needs_out: Literal["folder", "vectors"] | None = None  # what the command must write, and the call need not
    show: Sequence[str] = ()  # the flags of the `steerline show` that prints such a folder


def row_of(prompt: sl.Prompt) -> Row:
    """Returns the prompt as a prompt file has it. Each span is a column, which the command needs `--span` for."""
    row: Row = {}
    if prompt.messages:
        row["messages"] = list(prompt.messages)
    elif prompt.token_ids:
        row["token_ids"] = list(prompt.token_ids)
    else:
        row["text"] = prompt.text
    if prompt.prefill:
        row["prefill"] = prompt.prefill
    if prompt.choices:
        row["choices"] = list(prompt.choices)
    return row | dict(prompt.spans)


def prompt_of(text: str, *, is_chat: bool) -> sl.Prompt:
    """Returns a text as it is, or as a user's turn."""
    if is_chat:
        return sl.Prompt(messages=[{"role": "user", "content": text}])
    return sl.Prompt(text)


def printing_rows(table: str, *columns: str) -> str:
    """Returns Python that prints these columns of every row, where `print` would leave most rows out."""
    return f"for row in {table}.select({', '.join(map(repr, columns))}).rows():\n    print(*row)"
