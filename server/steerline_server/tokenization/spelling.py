"""From tokens to their text and their bytes, as they stand in the middle of a text.

A tokenizer decodes a token differently at the edge of a text: SentencePiece drops the space of " dog" there. So tokens
are decoded beside an ordinary one, the neighbour, whose own text is then cut off. A tokenizer also turns a part of a
character into U+FFFD, so the bytes of such a token are read from its name in the vocabulary.
"""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REPLACEMENT = "\ufffd"  # what bytes that are not a whole character decode to
_FALLBACK_BYTE = re.compile(r"<0x(?P<hex>[0-9A-Fa-f]{2})>")  # how SentencePiece names a byte
_RARE_WORD = "zqxjzq"  # every vocabulary cuts it into pieces, which neither start nor end a word in its middle


class Spelling:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        pieces = tokenizer.encode(_RARE_WORD, add_special_tokens=False)
        self._neighbour = pieces[len(pieces) // 2]
        self._text_before = self.decode([self._neighbour])
        self._text_after = self.decode([self._neighbour, self._neighbour]).removeprefix(self._text_before)
        # Each cache holds at most the vocabulary.
        self.bytes_of = cache(self._bytes_of)
        self.bytes_in_text = cache(self._bytes_in_text)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Returns the text that starts with these tokens.

        A model's head is often padded past its tokenizer's vocabulary, and it can draw a token there. Such a token has
        no text. A tokenizer in Rust passes over it, where one in Python would raise an error.
        """
        known = list(ids) if self._tokenizer.is_fast else [token for token in ids if token <= self._last_token]
        return str(
            self._tokenizer.decode(known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
        )

    def continuation(self, ids: Sequence[int]) -> str:
        """Returns the text that these tokens add to a text, without the special ones."""
        text = self.decode([self._neighbour, *ids], skip_special_tokens=True)
        if REPLACEMENT in text:
            # After one stray byte, SentencePiece's decoder would spoil the whole characters around it too.
            return b"".join(map(self.bytes_in_text, ids)).decode(errors="replace")
        return text.removeprefix(self._text_before)

    @cached_property
    def _last_token(self) -> int:
        """The highest id. A tokenizer's length misses it if ids are skipped, and its vocabulary if a name repeats."""
        return max(len(self._tokenizer) - 1, *self._tokenizer.get_vocab().values())

    def _bytes_of(self, token: int) -> bytes:
        """Returns the token's UTF-8, which may be a part of a character. A special token has that of its name."""
        between = self.decode([self._neighbour, token, self._neighbour])
        text = between.removeprefix(self._text_before).removesuffix(self._text_after)
        if REPLACEMENT not in text:
            return text.encode()
        name = str(self._tokenizer.convert_ids_to_tokens(token))
        if fallback := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(fallback["hex"])
        alphabet = _byte_level_alphabet()
        if all(character in alphabet for character in name):
            return bytes(alphabet[character] for character in name)
        return text.encode()  # the token is the character U+FFFD itself

    def _bytes_in_text(self, token: int) -> bytes:
        """Returns the bytes that the token adds to a generated text. A special token adds none."""
        if self.decode([self._neighbour, token], skip_special_tokens=True) == self._text_before:
            return b""
        return self.bytes_of(token)


@cache
def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character stands for in a vocabulary like GPT-2's."""
    # Importing transformers takes seconds, which should not delay the errors of a server's start.
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
