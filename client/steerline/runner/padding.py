"""Token ids that came without an attention mask, and may be padded.

A pad in a prompt is read like any token, so `last` would be a pad's position. Only the server knows which tokens are
pads. So the ends of such rows are kept with the prompts until a task asks it.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Prompt

_REMEDY = (
    "a pad would be read as part of the prompt; give the attention_mask with the ids, as the tokenizer's whole output "
    "or a table's column, or, if these tokens are meant, give each row as sl.Prompt(token_ids=row)"
)


@dataclass(frozen=True, slots=True)
class _Ends:
    """The tokens at both ends of a row."""

    row: int
    first_two: tuple[int, ...]
    last_two: tuple[int, ...]

    @property
    def first(self) -> int:
        return self.first_two[0]

    @property
    def last(self) -> int:
        return self.last_two[-1]


@dataclass(frozen=True)
class UnmaskedIds:
    """Rows of token ids that have one length, as padding would make them."""

    noun: str  # what a message calls a row, such as "prompt" or "source"
    rows: list[_Ends]
    is_array: bool  # they came as one 2-D tensor or array, and not as lists

    @classmethod
    def among(cls, prompts: Mapping[int, Prompt], noun: str, is_array: bool = False) -> list["UnmaskedIds"]:
        """Returns a batch if these prompts, by row, are all token ids of one length, and otherwise none."""
        lengths = {len(prompt.token_ids) for prompt in prompts.values()}
        if len(lengths) != 1 or 0 in lengths:
            return []
        if all("reply" in prompt.spans for prompt in prompts.values()):  # generated texts may end in the pad token
            return []
        rows = [
            _Ends(row, first_two=tuple(prompt.token_ids[:2]), last_two=tuple(prompt.token_ids[-2:]))
            for row, prompt in prompts.items()
        ]
        return [cls(noun, rows, is_array)]

    def check(self, pads: Collection[int]) -> None:
        """Refuses an array that looks padded. Lists that do may be pieces of a corpus, so they get a warning."""
        clear_sign = self._clear_sign(pads)
        if clear_sign and self.is_array:
            raise SteerlineError(f"{clear_sign}, and {_REMEDY}")
        if sign := self.sign(pads):
            warnings.warn(f"{sign}, and {_REMEDY}", stacklevel=1)

    def sign(self, pads: Collection[int]) -> str:
        """Says what looks like padding, or gives ''."""
        return self._clear_sign(pads) or self._faint_sign(pads)

    def _clear_sign(self, pads: Collection[int]) -> str:
        doubled = {(pad, pad) for pad in pads}
        for ends in self.rows:
            if ends.first_two in doubled:
                return f"{self.noun} {ends.row} begins with two pads (token {ends.first})"
            if ends.last_two in doubled:
                return f"{self.noun} {ends.row} ends in two pads (token {ends.last})"
        padded = [ends for ends in self.rows if ends.last in pads]
        if padded and len(padded) < len(self.rows):
            return f"{self.noun} {padded[0].row} ends in a pad (token {padded[0].last}) where others do not"
        return ""

    def _faint_sign(self, pads: Collection[int]) -> str:
        """Says what may be padding, and may well not be.

        A lone first pad may be a start token, as in GPT-2. Zero is the default pad of torch and NumPy.
        """
        padded = [ends for ends in self.rows if ends.first in pads]
        if padded and len(padded) < len(self.rows):
            return f"{self.noun} {padded[0].row} begins with a pad (token {padded[0].first}) where others do not"
        for ends in self.rows:
            if (0, 0) in (ends.first_two, ends.last_two):
                return f"{self.noun} {ends.row} begins or ends with zeros, which may be padding"
        return ""


class PaddingWatch:
    """Checks the blocks of a streamed input until one looks padded, so that a long job warns once."""

    def __init__(self, pads: Collection[int], already_checked: Sequence[UnmaskedIds]) -> None:
        self._pads = pads
        self._has_warned = any(batch.sign(pads) for batch in already_checked)

    def check(self, batches: Sequence[UnmaskedIds]) -> None:
        for batch in batches:
            if not self._has_warned and batch.sign(self._pads):
                self._has_warned = True
                batch.check(self._pads)
