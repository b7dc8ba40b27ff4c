"""From the prompts that a program passes, in any of their forms, to Prompt objects."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from steerline.runner.padding import UnmaskedIds
from steerline_data.errors import error_context
from steerline_data.prompt import EmptyRow, Prompt, as_prompt
from steerline_data.readers.formats.frames import frame_tables, is_frame
from steerline_data.tokenized import is_tokenizer_output, unpadded_rows
from steerline_data.validation import listed

if TYPE_CHECKING:
    from steerline_data.readers.formats.columns import UserTable
    from steerline_data.readers.prompts.prompt_format import PromptFormat

TokenBatch = Iterable[Sequence[int]] | Mapping[str, object]  # a 2-D array of token ids, or a tokenizer's output


class Given(NamedTuple):
    rows: list[Prompt | EmptyRow]
    unmasked: list[UnmaskedIds]  # to be checked against the model's pads


def read_given(prompts: object, noun: str = "prompt", first: int = 0) -> Given:
    """Reads a list of prompts, a 2-D array of ids, a tokenizer's output, a frame or generated texts.

    A message calls a row by the `noun` and its number, which counts from `first`.
    """
    if is_frame(prompts):
        return _read_frame(prompts, noun, first)
    if is_tokenizer_output(prompts):
        members = tuple(unpadded_rows(prompts))
        ids = prompts["input_ids"]
    else:
        members = listed(prompts, object, f"{noun}s", "texts, token ids, messages or Prompt objects")
        ids = prompts
    rows: list[Prompt | EmptyRow] = []
    without_a_mask: dict[int, Prompt] = {}  # by row; a Prompt object is taken as it is, and is not among them
    for row, member in enumerate(members, first):
        if isinstance(member, EmptyRow | Prompt):
            rows.append(member)
            continue
        with error_context(f"{noun} {row}"):
            prompt = as_prompt(member)
        rows.append(prompt)
        if not _has_mask(prompts) and not _has_mask(member):
            without_a_mask[row] = prompt
    return Given(rows, UnmaskedIds.among(without_a_mask, noun, is_array=_is_2d_array(ids)))


def read_table(table: "UserTable", form: "PromptFormat", noun: str, first: int) -> Given:
    """Does what `read_given` does, for a table that is read by `form`."""
    from steerline_data.readers.prompts.reader import read_prompts

    rows = read_prompts(table, form)
    if form.reads(table, "attention_mask"):
        return Given(rows, [])
    prompts = {row: prompt for row, prompt in enumerate(rows, first) if isinstance(prompt, Prompt)}
    return Given(rows, UnmaskedIds.among(prompts, noun))


def _read_frame(frame: object, noun: str, first: int) -> Given:
    from steerline_data.readers.prompts.prompt_format import PromptFormat

    [table] = frame_tables(frame, None)
    return read_table(table, PromptFormat(scored=True), noun, first)


def is_batch(given: object) -> TypeGuard[TokenBatch]:
    """Tells whether this stands for a list of prompts, if perhaps a list of one, as a tokenizer returns it."""
    if isinstance(given, str):  # it is one prompt's text, even if a folder has that name
        return False
    return is_tokenizer_output(given) or _is_2d_array(given) or is_frame(given)


def _is_2d_array(given: object) -> bool:
    return getattr(given, "ndim", None) == 2


def _has_mask(given: object) -> bool:
    return is_tokenizer_output(given) and given.get("attention_mask") is not None
