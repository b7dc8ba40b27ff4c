"""A tokenizer's output, as each prompt's own token ids without their padding."""

from collections.abc import Mapping, Sequence
from typing import TypeGuard

from steerline_data.errors import SteerlineError, error_context
from steerline_data.validation import unwrapped


def is_tokenizer_output(given: object) -> TypeGuard[Mapping[str, object]]:
    """Knows a BatchEncoding, or a dict made from one, by its keys: transformers need not be installed."""
    return isinstance(given, Mapping) and "input_ids" in given


def unpadded_rows(output: Mapping[str, object]) -> list[list[int]]:
    """Returns the ids of each prompt that the tokenizer was given, whether that was one text or a batch."""
    rows = _rows(output["input_ids"], "input_ids")
    if output.get("attention_mask") is None:
        return rows
    masks = _rows(output["attention_mask"], "attention_mask")
    if len(masks) != len(rows):
        raise SteerlineError(f"attention_mask has {len(masks)} rows for the {len(rows)} of input_ids; give each one")
    unpadded = []
    for number, (ids, mask) in enumerate(zip(rows, masks, strict=True)):
        with error_context(f"row {number} of input_ids"):
            unpadded.append(without_padding(ids, mask))
    return unpadded


def without_padding(ids: Sequence[int], mask: Sequence[int]) -> list[int]:
    """Returns the ids where the attention mask is 1: `[9, 4, 5]` under `[0, 1, 1]` gives `[4, 5]`."""
    if len(mask) != len(ids) or not all(value in (0, 1) for value in mask):
        raise SteerlineError(f"its attention_mask must have a 0 or a 1 for each of its {len(ids)} tokens")
    attended = [position for position, value in enumerate(mask) if value]
    if not attended:
        raise SteerlineError("its attention_mask leaves no token; leave the row out")
    unpadded = list(ids[attended[0] : attended[-1] + 1])
    if len(unpadded) != len(attended):
        raise SteerlineError(
            "its attention_mask hides tokens in the middle, and a prompt's tokens are all read; "
            "give the ids that you mean as a list"
        )
    return unpadded


def _rows(given: object, name: str) -> list[list[int]]:
    """Returns [prompts, tokens], given that or one prompt's [tokens]. A Prompt checks the ids themselves."""
    values = _as_list(given)
    if not isinstance(values, list):
        raise SteerlineError(f"{name} must be a list, an array or a tensor, not {given!r:.60}")
    members = [_as_list(value) for value in values]
    rows = [member for member in members if isinstance(member, list)]
    is_a_batch = len(rows) == len(members)
    return rows if is_a_batch else [values]


def _as_list(given: object) -> object:
    return list(given) if isinstance(given, tuple) else unwrapped(given)
