"""From a prompt and its choices to token ids."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Prompt
from steerline_server.engines.tokens import Ids
from steerline_server.errors import ContextTooLong
from steerline_server.tokenization.chat import ChatTemplate, Options
from steerline_server.tokenization.choice_tokens import Encode, check_distinct, join_choices
from steerline_server.tokenization.response_templates import ResponseTemplate, find_response_template
from steerline_server.tokenization.special_tokens import MARK
from steerline_server.tokenization.spelling import Spelling

_MOST_MERGED = 64  # of a prompt's last tokens with a choice
_CHARACTERS_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Piece:
    """A part of a long prompt. Its token `i` is the prompt's token `offset + i`, from `start` on."""

    ids: Ids
    offset: int = 0
    start: int = 0  # 1 in a later piece


class Tokenizer:
    def __init__(
        self,
        tokenizer: Any,
        vocabulary: int,
        max_tokens: int,
        stop_tokens: frozenset[int],
        start_token: int | None = None,
    ) -> None:
        """`start_token` is what the model's config calls its BOS, for a tokenizer that has none."""
        self.pretrained = tokenizer
        self.chat = ChatTemplate(tokenizer, stop_tokens)
        self._vocabulary = vocabulary
        self.max_tokens = max_tokens
        self.stop_tokens = stop_tokens
        # The first call switches off any truncation or padding saved with the tokenizer; later ones change nothing,
        # so threads can share it.
        sample = tokenizer("a", return_special_tokens_mask=True)
        # What the tokenizer puts before a text. What it puts after one, an end token, is never wanted in a prompt.
        self._bos: Ids = tuple(sample["input_ids"][: [*sample["special_tokens_mask"], 0].index(0)])
        named = (tokenizer.bos_token_id, start_token, tokenizer.eos_token_id)
        # What `bos` leads a text with. In a model without a BOS, the end token is what came before a document.
        self._start: Ids = self._bos or tuple(token for token in named if token is not None)[:1]
        self.spelling = Spelling(tokenizer)

    @property
    def adds_bos(self) -> bool:
        """Whether a text gets a start token without being asked for one."""
        return bool(self._bos)

    @cached_property
    def response_template(self) -> ResponseTemplate | None:
        """What takes the model's replies apart, if anything does."""
        return find_response_template(self.pretrained, self.chat)

    def encode(
        self,
        prompt: Prompt,
        choices: Sequence[str] = (),
        any_length: bool = False,
        options: Options | None = None,
        bos: bool = False,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> tuple[Ids, tuple[Ids, ...]]:
        """The context, and the tokens after it of each of `choices`, or of the prompt's own `choice_ids`.

        A prompt that is far too long is not joined to its choices.
        """
        encode = partial(self._encode, check_cancelled=check_cancelled)
        text = self.chat.render(prompt, {} if options is None else options) if prompt.messages else prompt.text or ""
        if not any_length:
            self._refuse_far_too_long(text + max(choices, key=len, default=""), encode)
        if prompt.token_ids:
            context, endings = tuple(prompt.token_ids), list(encode(choices))
        else:
            [context], endings = encode([text]), []
            lead = self._lead_for(prompt, context, bos)
            if choices and len(context) > self.max_tokens + _MOST_MERGED:
                return lead + context, ()
            if choices:
                context, endings = join_choices(text, context, choices, encode, self.spell)
            context = lead + context
        endings = endings or prompt.choice_ids
        if not context:
            raise SteerlineError(
                "no token of the prompt is left once a choice is joined to it; start the choices with a space"
                if choices
                else "the prompt has no tokens"
            )
        if (largest := max(max(ids, default=0) for ids in (context, *endings))) >= self._vocabulary:
            raise SteerlineError(f"token id {largest} is outside the model's vocabulary of {self._vocabulary}")
        check_distinct(choices or prompt.choice_ids, endings)
        return context, tuple(endings)

    def encode_text(self, text: str, with_bos: bool, any_length: bool = False) -> Ids:
        encode = partial(self._encode, check_cancelled=lambda: None)
        if not any_length:
            self._refuse_far_too_long(text, encode)
        [ids] = encode([text])
        return self._bos + ids if with_bos and ids[: len(self._bos)] != self._bos else ids

    def led_by_start_token(self, ids: Ids) -> Ids:
        """Returns a text's tokens as `bos` makes them."""
        return self._start_for(ids) + ids

    def covering(self, prompt: Prompt, text: str, places: Sequence[range], bos: bool) -> list[range]:
        """For each range of the characters of the prompt's text, the prompt's tokens that hold any of them."""
        if not self.pretrained.is_fast:
            raise SteerlineError("spans need a tokenizer with a tokenizer.json; give positions as indices")
        if MARK in text:
            offsets, places = self.chat.special_tokens.offsets(text, places)
            [ids] = self.chat.special_tokens.encode([text])
        else:
            found = self.pretrained(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            offsets = found["offset_mapping"]
            ids = found["input_ids"]
        shift = len(self._lead_for(prompt, tuple(ids), bos))
        ranges = []
        for place in places:
            # A token of spaces alone may have its offsets trimmed to nothing, at its end.
            held = [
                at for at, (start, end) in enumerate(offsets) if min(start, end - 1) < place.stop and end > place.start
            ]
            ranges.append(range(held[0] + shift, held[-1] + shift + 1) if held else range(0))
        return ranges

    def _lead_for(self, prompt: Prompt, tokens: Ids, bos: bool) -> Ids:
        """What goes before a text's own tokens. Unless `bos` asks for one, a chat's BOS is left to its template."""
        if bos:
            return self._start_for(tokens)
        if prompt.messages or tokens[: len(self._bos)] == self._bos:
            return ()
        return self._bos

    def _start_for(self, tokens: Ids) -> Ids:
        """Returns the start token, unless these tokens begin with it."""
        if not self._start:
            raise SteerlineError("this model names no start token; leave bos out, and write one in the text")
        return () if tokens[: len(self._start)] == self._start else self._start

    def too_long(self, context: Ids, choices: Sequence[Ids]) -> bool:
        return _length(context, choices) > self.max_tokens

    def check_length(self, context: Ids, choices: Sequence[Ids]) -> None:
        if self.too_long(context, choices):
            raise self._over_the_limit(str(_length(context, choices)))

    def _refuse_far_too_long(self, text: str, encode: Encode) -> None:
        """Counts part by part and stops early: 3 MB of text at once would take seconds, and 500 MB."""
        if len(text) <= _CHARACTERS_AT_ONCE:
            return
        at_least = 0
        for at in range(0, len(text), _CHARACTERS_AT_ONCE):
            [ids] = encode([text[at : at + _CHARACTERS_AT_ONCE]])
            at_least += len(ids) - 2 * _MOST_MERGED
            if at_least > self.max_tokens:
                raise self._over_the_limit(f"over {at_least}")

    def _over_the_limit(self, count: str) -> ContextTooLong:
        remedy = "shorten it or, in a dump, use --window"
        message = f"it has {count} tokens and the limit is {self.max_tokens}; {remedy}"
        return ContextTooLong(message, self.max_tokens, prompt_tokens=count)

    def pieces(self, ids: Ids, window: int) -> list[Piece]:
        """Cuts a prompt into windows.

        A piece's first token becomes an attention sink, with a huge norm. So each later piece starts with a token that
        is not read: the prompt's BOS or, if it has none, the token before the piece.
        """
        if not 2 <= window <= self.max_tokens:
            raise SteerlineError(f"window must be from 2 to {self.max_tokens} tokens, not {window}")
        bos = ids[:1] == self._start[:1]
        starts = range(window, len(ids), window - 1)
        later = [Piece((ids[0 if bos else at - 1], *ids[at : at + window - 1]), at - 1, 1) for at in starts]
        return [Piece(ids[:window]), *later]

    def text(self, token: int) -> str:
        """Returns the token's text, with its leading space, and with U+FFFD for a part of a character."""
        return self.spelling.bytes_of(token).decode(errors="replace")

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        """Returns the tokens that these texts spell and a generated text leaves out, with their names."""
        tokens = {token for ids in self._encode(texts, check_cancelled=lambda: None) for token in ids}
        names = {token: self.spell([token]) for token in tokens if not self.spelling.bytes_in_text(token)}
        return {token: name for token, name in names.items() if name}

    def spell(self, ids: Sequence[int]) -> str:
        """Returns the text that starts with these tokens, special ones included."""
        return str(self.pretrained.decode(ids, clean_up_tokenization_spaces=False))

    def _encode(self, texts: Iterable[str], check_cancelled: Callable[[], None]) -> Iterator[Ids]:
        """Adds no special tokens. A few texts at a time: the tokenizer's own records take hundreds of bytes a token."""
        rest = iter(texts)
        for first in rest:
            check_cancelled()
            batch = [first, *islice(rest, min(_CHARACTERS_AT_ONCE // (len(first) + 1), 31))]
            if any(MARK in text for text in batch):
                yield from map(tuple, self.chat.special_tokens.encode(batch))
            else:
                found = self.pretrained(batch, add_special_tokens=False, return_attention_mask=False, verbose=False)
                yield from map(tuple, found["input_ids"])


def _length(context: Ids, choices: Sequence[Ids]) -> int:
    return len(context) + max(map(len, choices), default=1) - 1  # a choice's last token is never run
