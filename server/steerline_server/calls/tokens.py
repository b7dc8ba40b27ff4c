"""From a prompt and its choices to token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any

import jinja2

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Prompt
from steerline_server.engines.choices import common_prefix

Ids = tuple[int, ...]
# For templates that print the date, so that a prompt is the same when a dump resumes tomorrow.
_TODAY = datetime(2024, 7, 26)
_MOST_MERGED = 64  # of a prompt's last tokens with a choice
_CHARACTERS_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Piece:
    """A part of a long prompt. Its token `i` is the prompt's token `offset + i`, from `start` on."""

    ids: Ids
    offset: int = 0
    start: int = 0  # 1 in a later piece


class Tokenizer:
    def __init__(self, tokenizer: Any, vocabulary: int, max_tokens: int, stop_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self.max_tokens = max_tokens
        self.stop_tokens = stop_tokens
        # The first call switches off any truncation or padding saved with the tokenizer; later ones change nothing,
        # so threads can share it.
        self._encode([""], special=False)

    def encode(
        self, prompt: Prompt, choices: Sequence[str] = (), any_length: bool = False
    ) -> tuple[Ids, tuple[Ids, ...]]:
        """The context, and each choice's tokens after it. A prompt that is far too long is not joined to them."""
        if prompt.token_ids:
            context, endings = tuple(prompt.token_ids), self._encode(choices, special=False)
        else:
            # A chat template writes its own BOS.
            text, special = (prompt.text, True) if prompt.text else (self._render(prompt), False)
            if not any_length and len(text) > _CHARACTERS_AT_ONCE:
                self._refuse_far_too_long(text)
            [alone] = self._encode([text], special)
            if choices and len(alone) > self.max_tokens + _MOST_MERGED:
                return alone, ()
            joined = self._encode([text + choice for choice in choices], special)
            context = alone[: min((common_prefix(alone, ids) for ids in joined), default=len(alone))]
            endings = [ids[len(context) :] for ids in joined]
        if not context:
            raise SteerlineError(
                "no token of the prompt is left once a choice is joined to it; start the choices with a space"
                if choices
                else "the prompt has no tokens"
            )
        if (largest := max(max(ids, default=0) for ids in (context, *endings))) >= self._vocabulary:
            raise SteerlineError(f"token id {largest} is outside the model's vocabulary of {self._vocabulary}")
        _check_distinct(choices, endings)
        return context, tuple(endings)

    def too_long(self, context: Ids, choices: Sequence[Ids]) -> bool:
        return _length(context, choices) > self.max_tokens

    def check_length(self, context: Ids, choices: Sequence[Ids]) -> None:
        if self.too_long(context, choices):
            raise self._over_the_limit(str(_length(context, choices)))

    def _refuse_far_too_long(self, text: str) -> None:
        """Counts part by part and stops early: 3 MB of text at once would take seconds, and 500 MB."""
        at_least = 0
        for at in range(0, len(text), _CHARACTERS_AT_ONCE):
            [ids] = self._encode([text[at : at + _CHARACTERS_AT_ONCE]], special=False)
            at_least += len(ids) - 2 * _MOST_MERGED
            if at_least > self.max_tokens:
                raise self._over_the_limit(f"over {at_least}")

    def _over_the_limit(self, count: str) -> SteerlineError:
        remedy = "shorten it or, in a dump, use --window"
        return SteerlineError(f"it has {count} tokens and the limit is {self.max_tokens}; {remedy}")

    def pieces(self, ids: Ids, window: int) -> list[Piece]:
        """Cuts a prompt into windows.

        A piece's first token becomes an attention sink, with a huge norm. So each later piece starts with a token that
        is not read: the prompt's BOS or, if it has none, the token before the piece.
        """
        if not 2 <= window <= self.max_tokens:
            raise SteerlineError(f"window must be from 2 to {self.max_tokens} tokens, not {window}")
        bos = ids[0] == self._tokenizer.bos_token_id
        starts = range(window, len(ids), window - 1)
        later = [Piece((ids[0 if bos else at - 1], *ids[at : at + window - 1]), at - 1, 1) for at in starts]
        return [Piece(ids[:window]), *later]

    def text(self, token: int) -> str:
        return str(self._tokenizer.decode([token], clean_up_tokenization_spaces=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _encode(self, texts: Sequence[str], special: bool) -> list[Ids]:
        asked = {"add_special_tokens": special, "return_attention_mask": False, "verbose": False}
        # A few at a time: the tokenizer's own records take hundreds of bytes a token.
        batches = (self._tokenizer(list(texts[at : at + 32]), **asked) for at in range(0, len(texts), 32))
        return [tuple(ids) for batch in batches for ids in batch["input_ids"]]

    def _render(self, prompt: Prompt) -> str:
        if not self._tokenizer.chat_template:
            raise SteerlineError("this model has no chat template; send text, or use an instruction-tuned model")
        opens_answer = bool(prompt.prefill) or prompt.messages[-1]["role"] != "assistant"
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                list(prompt.messages), tokenize=False, add_generation_prompt=opens_answer, strftime_now=_TODAY.strftime
            )
        except jinja2.TemplateError as error:
            raise SteerlineError(f"the model's chat template refuses these messages: {error}") from None
        return rendered + prompt.prefill


def _length(context: Ids, choices: Sequence[Ids]) -> int:
    return len(context) + max(map(len, choices), default=1) - 1  # a choice's last token is never run


def _check_distinct(choices: Sequence[str], endings: list[Ids]) -> None:
    for choice, ids in zip(choices, endings, strict=True):
        if not ids:
            raise SteerlineError(f"choice {choice!r} has no tokens")
    for (shorter, first), (longer, second) in pairwise(sorted(zip(endings, choices, strict=True))):
        if longer[: len(shorter)] == shorter:
            raise SteerlineError(
                f"the tokens of choice {first!r} begin those of choice {second!r}, so their probabilities overlap; "
                "drop one, or end each choice with a mark such as a full stop"
            )
