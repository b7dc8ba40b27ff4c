"""Reading users' files as the command does."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, Unpack

from steerline_data.cases import CaseFields
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.steer import Steer

File = str | os.PathLike[str]


class FileOptions(TypedDict, total=False):
    """The fields of `PromptFormat`, which are the command's flags."""

    encoding: str | None
    stdin_format: str | None
    field: str | None
    escapes: bool
    text_column: str | None
    messages_column: str | None
    template: str | None
    id_column: str | None
    choice_columns: Sequence[str]
    choice_id_columns: Sequence[str]
    positive_column: str | None
    negative_column: str | None
    ignore_column: Sequence[str]
    span: Sequence[str]
    chat: bool
    system: str
    prefill: str
    skip_empty: bool
    sample: int | None
    sample_seed: int
    pairs: bool


def read_prompts(path: File, **options: Unpack[FileOptions]) -> list[Prompt | EmptyRow]:
    """Returns each row's prompt, with any choices and values of its own. With `pairs=True`, those are its answers."""
    from steerline_data.readers.prompts import reader
    from steerline_data.readers.prompts.prompt_format import PromptFormat

    form = PromptFormat(scored=True, **options)
    table = reader.read_prompt_table([Path(path)], form)
    return reader.read_prompts(table, form)


def read_pairs(path: File, **options: Unpack[FileOptions]) -> list[tuple[Prompt, Prompt]]:
    """Returns each row's positive and negative side, which is a whole prompt or else the answer to the row's prompt."""
    from steerline_data.readers.prompts import pairs
    from steerline_data.readers.prompts.prompt_format import PromptFormat

    rows = pairs.read_pairs([Path(path)], PromptFormat(**options))
    return [pair for pair in rows if not isinstance(pair, EmptyRow)]


def read_cases(path: File) -> dict[str, list[Steer] | CaseFields]:
    """Returns each case by its name: its steers or, if it has a system prompt, a dict of `system` and `steers`."""
    from steerline_data.readers import cases

    return cases.read_cases(Path(path))
