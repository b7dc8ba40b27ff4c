"""Reading users' files as the command does. The options are its flags, such as `text_column` and `chat`."""

import os
from pathlib import Path
from typing import Any

from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.steer import Steer

File = str | os.PathLike[str]


def read_prompts(path: File, **options: Any) -> list[Prompt | EmptyRow]:
    """With the rows' own choices and values, if they have any. With `pairs=True`, those are a pair's two answers."""
    from steerline_data.readers.prompts import reader as prompts
    from steerline_data.readers.prompts.prompt_format import PromptFormat

    form = PromptFormat(scored=True, **options)
    return prompts.read_prompts(prompts.read_prompt_table([Path(path)], form), form)


def read_pairs(path: File, **options: Any) -> list[tuple[Prompt, Prompt]]:
    """Each side is a whole prompt, or else the answer to the row's prompt."""
    from steerline_data.readers.prompts import pairs
    from steerline_data.readers.prompts.prompt_format import PromptFormat

    found = pairs.read_pairs([Path(path)], PromptFormat(**options))
    return [pair for pair in found if not isinstance(pair, EmptyRow)]


def read_cases(path: File) -> dict[str, list[Steer]]:
    from steerline_data.readers import cases

    return cases.read_cases(Path(path))
