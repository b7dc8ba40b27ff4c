"""From a prompt and its choices to token ids."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Prompt
from steerline_server.engines.tokens import Ids
from steerline_server.errors import ContextTooLong
from steerline_server.tokenization.chat import ChatTemplate, Options
from steerline_server.tokenization.choice_tokens import Encode, PromptTokens, check_distinct, join_choices
from steerline_server.tokenization.response_templates import ResponseTemplate, find_response_template
from steerline_server.tokenization.special_tokens import MARK
from steerline_server.tokenization.spelling import Spelling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Offsets = Sequence[tuple[int, int]]  # for each token, the characters at which it starts and stops
_MOST_MERGED = 64  # how many of a prompt's last tokens may merge with a choice
# The tokenizer's own records take hundreds of bytes a token, so it is given no more than this at a time.
_CHARACTERS_AT_ONCE = 1 << 15
_TEXTS_AT_ONCE = 32


@dataclass(frozen=True)
class Piece:
    """A part of a long prompt. Its token `i` is the prompt's token `offset + i`, from `start` on."""

    ids: Ids
    offset: int = 0
    start: int = 0  # 1 in a later piece


class BareTokens(NamedTuple):
    """A prompt's own tokens, before a start token or a choice is joined to them."""

    text: str  # as the tokenizer got it, which for a chat is as its template wrote it; empty for token ids
    ids: Ids
    offsets: Offsets | None = None


def never_cancelled() -> None:
    pass


class Tokenizer:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        vocabulary: int,
        max_tokens: int,
        stop_tokens: frozenset[int],
        start_token: int | None = None,
    ) -> None:
        """`start_token` is what the model's config calls its BOS, for a tokenizer that has none."""
        self.pretrained: Any = tokenizer  # its attributes and their types depend on its backend
        self.chat = ChatTemplate(tokenizer, stop_tokens)
        self._vocabulary = vocabulary
        self.max_tokens = max_tokens
        self.stop_tokens = stop_tokens
        # This first call also switches off any truncation or padding saved with the tokenizer. Later ones change
        # nothing, so threads can share it.
        self._bos = _added_before_a_text(tokenizer)
        # What `bos` leads a text with. In a model without a BOS, the end token is what came before a document.
        named = (tokenizer.bos_token_id, start_token, tokenizer.eos_token_id)
        self._start: Ids = self._bos or tuple(token for token in named if token is not None)[:1]
        self.spelling = Spelling(tokenizer)
        self._backend_suffices = _only_wraps_its_backend(tokenizer)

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
    ) -> PromptTokens:
        """Returns the context, and the tokens after it of each of `choices`, or of the prompt's own `choice_ids`."""
        bare = self.bare_tokens(prompt, choices, any_length, {} if options is None else options)
        return self.in_context(prompt, bare, choices, bos)

    def bare_tokens(
        self,
        prompt: Prompt,
        choices: Sequence[str],
        any_length: bool,
        options: Options,
        with_offsets: bool = False,
        check_cancelled: Callable[[], None] = never_cancelled,
    ) -> BareTokens:
        """Does the first half of `encode`. A tokenizer that is written in Python gives no offsets."""
        encode = partial(self._encode, check_cancelled=check_cancelled)
        text = self.chat.render(prompt, options) if prompt.messages else prompt.text or ""
        if not any_length:
            self._refuse_far_too_long(text + max(choices, key=len, default=""), encode)
        if prompt.token_ids:
            return BareTokens(text, tuple(prompt.token_ids))
        if with_offsets and self.pretrained.is_fast and MARK not in text:
            encoded = self.pretrained(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            return BareTokens(text, tuple(encoded["input_ids"]), encoded["offset_mapping"])
        [ids] = encode([text])
        return BareTokens(text, ids)

    def in_context(
        self,
        prompt: Prompt,
        bare: BareTokens,
        choices: Sequence[str],
        bos: bool,
        check_cancelled: Callable[[], None] = never_cancelled,
    ) -> PromptTokens:
        """Does the second half of `encode`. A prompt that is far too long is not joined to its choices."""
        encode = partial(self._encode, check_cancelled=check_cancelled)
        lead = self.lead_for(prompt, bare.ids, bos)
        if not choices:
            tokens = PromptTokens(lead + bare.ids, tuple(prompt.choice_ids))
        elif prompt.token_ids:
            tokens = PromptTokens(bare.ids, tuple(encode(choices)))
        elif len(bare.ids) > self.max_tokens + _MOST_MERGED:
            return PromptTokens(lead + bare.ids, ())
        else:
            joined = join_choices(bare.text, bare.ids, choices, encode, self.spelling.decode)
            tokens = PromptTokens(lead + joined.context, joined.choices)
        if not tokens.context and choices:
            raise SteerlineError(
                "no token of the prompt is left once a choice is joined to it; start the choices with a space"
            )
        self.check_ids(tokens)
        check_distinct(choices or prompt.choice_ids, tokens.choices)
        return tokens

    def encode_text(self, text: str, with_bos: bool, any_length: bool = False) -> Ids:
        """Returns a text's tokens: with `with_bos`, after any start token that the tokenizer adds by itself."""
        if not any_length:
            self._refuse_far_too_long(text, self._encode)
        [ids] = self._encode([text])
        if with_bos and not _starts_with(ids, self._bos):
            return self._bos + ids
        return ids

    def led_by_start_token(self, ids: Ids) -> Ids:
        """Returns a text's tokens as `bos` makes them."""
        return self.start_for(ids) + ids

    def lead_for(self, prompt: Prompt, ids: Ids, bos: bool) -> Ids:
        """Returns what goes before a prompt's bare tokens. Without `bos`, a chat's BOS is left to its template."""
        if prompt.token_ids:
            return ()
        if bos:
            return self.start_for(ids)
        if prompt.messages or _starts_with(ids, self._bos):
            return ()
        return self._bos

    def start_for(self, ids: Ids) -> Ids:
        """Returns the start token, unless these tokens begin with it."""
        if not self._start:
            raise SteerlineError("this model names no start token; leave bos out, and write one in the text")
        return () if _starts_with(ids, self._start) else self._start

    def check_ids(self, tokens: PromptTokens) -> None:
        """Refuses an empty context, and an id that the model does not have."""
        if not tokens.context:
            raise SteerlineError("the prompt has no tokens")
        ids = [*tokens.context, *(token for choice in tokens.choices for token in choice)]
        for extreme in (max(ids), min(ids)):
            if not 0 <= extreme < self._vocabulary:
                raise SteerlineError(f"token id {extreme} is outside the model's vocabulary of {self._vocabulary}")

    def too_long(self, tokens: PromptTokens) -> bool:
        return tokens.length > self.max_tokens

    def check_length(self, tokens: PromptTokens) -> None:
        if self.too_long(tokens):
            raise self._over_the_limit(str(tokens.length))

    def _refuse_far_too_long(self, text: str, encode: Encode) -> None:
        """Counts part by part and stops early: 3 MB of text at once would take seconds, and 500 MB."""
        if len(text) <= _CHARACTERS_AT_ONCE:
            return
        at_least = 0
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            [ids] = encode([text[start : start + _CHARACTERS_AT_ONCE]])
            at_least += len(ids) - 2 * _MOST_MERGED  # either end of a part may merge with its neighbour
            if at_least > self.max_tokens:
                raise self._over_the_limit(f"over {at_least}")

    def _over_the_limit(self, count: str) -> ContextTooLong:
        remedy = "shorten it or, in a dump, use --window"
        message = f"it has {count} tokens and the limit is {self.max_tokens}; {remedy}"
        return ContextTooLong(message, self.max_tokens, prompt_tokens=count)

    def pieces(self, ids: Ids, window: int | None) -> list[Piece]:
        """Cuts a prompt into windows. Without a window, it is one piece.

        A piece's first token becomes an attention sink, with a huge norm. So each later piece starts with a token that
        is not read: the prompt's BOS or, if it has none, the token before the piece.
        """
        if window is None:
            return [Piece(ids)]
        if not 2 <= window <= self.max_tokens:
            raise SteerlineError(f"window must be from 2 to {self.max_tokens} tokens, not {window}")
        has_bos = ids[:1] == self._start[:1]
        pieces = [Piece(ids[:window])]
        step = window - 1
        for first in range(window, len(ids), step):
            sink = ids[0] if has_bos else ids[first - 1]
            pieces.append(Piece((sink, *ids[first : first + step]), offset=first - 1, start=1))
        return pieces

    def text(self, token: int) -> str:
        """Returns the token's text, with its leading space, and with U+FFFD for a part of a character."""
        return self.spelling.bytes_of(token).decode(errors="replace")

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        """Returns the tokens that these texts spell and a generated text leaves out, with their names."""
        tokens = {token for ids in self._encode(texts) for token in ids}
        names = {token: self.spelling.decode([token]) for token in tokens if not self.spelling.bytes_in_text(token)}
        return {token: name for token, name in names.items() if name}

    def _encode(self, texts: Iterable[str], check_cancelled: Callable[[], None] = never_cancelled) -> Iterator[Ids]:
        """Yields each text's tokens, with no special tokens added. The texts are taken to be of like lengths."""
        rest = iter(texts)
        for first in rest:
            check_cancelled()
            more = min(_CHARACTERS_AT_ONCE // (len(first) + 1), _TEXTS_AT_ONCE - 1)
            yield from map(tuple, self._encode_batch([first, *islice(rest, more)]))

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        if any(MARK in text for text in texts):
            return self.chat.special_tokens.encode(texts)
        if self._backend_suffices:  # it takes half the time, since it works out no offsets
            encodings = self.pretrained.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        encoded = self.pretrained(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])


def _added_before_a_text(tokenizer: "PreTrainedTokenizerBase") -> Ids:
    """Returns what the tokenizer puts before a text. What it puts after one, an end token, is never wanted."""
    sample = tokenizer("a", return_special_tokens_mask=True)
    leading = list(takewhile(bool, sample["special_tokens_mask"]))
    return tuple(sample["input_ids"][: len(leading)])


def _only_wraps_its_backend(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether its class hands a text to the Rust library as it is. Code Llama's, for one, rewrites it first."""
    from transformers import TokenizersBackend  # here, so that a server's port opens before this slow import

    methods = ("__call__", "_encode_plus")
    return all(getattr(type(tokenizer), name, None) is getattr(TokenizersBackend, name) for name in methods)


def _starts_with(ids: Ids, start: Ids) -> bool:
    return ids[: len(start)] == start
