"""Where each token starts in a text, counted in characters."""

import codecs
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from steerline_data.generating import Token
from steerline_server.engines.tokens import Ids
from steerline_server.tokenization.tokens import Tokenizer


@dataclass(frozen=True, slots=True)
class PlacedToken:
    token: Token
    offset: int  # of the character that holds its first byte


@dataclass(frozen=True, slots=True)
class PromptText:
    text: str
    offsets: Sequence[int]  # one for each of its tokens


class OffsetCounter:
    """Counts the characters that a run of tokens' bytes make.

    The tokens "a", the first half of "é", its second half and "b" start at 0, 1, 1 and 2.
    """

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._whole_characters = 0

    def add(self, token_bytes: bytes) -> int:
        """Returns the offset of the next token."""
        offset = self._whole_characters
        unfinished, _ = self._decoder.getstate()
        if unfinished and token_bytes:
            # The token goes on with that character, or else breaks it off and starts after its U+FFFD.
            offset += len((unfinished + token_bytes[:1]).decode(errors="replace")) - 1
        self._whole_characters += len(self._decoder.decode(token_bytes))
        return offset


class TokenPlacer:
    """Places the tokens of one generation in its text, which lags them while it may become a stop string."""

    def __init__(self, bytes_in_text: Callable[[int], bytes]) -> None:
        self._bytes_in_text = bytes_in_text
        self._counter = OffsetCounter()
        self._text_length = 0
        self._waiting: deque[PlacedToken] = deque()

    def add(self, token: Token) -> list[PlacedToken]:
        """Returns the tokens that the text has now reached. Those that a stop string cuts off stand at its end.

        A token that a monitor withheld has no place. It only brings the text that was held back before it.
        """
        self._text_length += len(token.text)
        if token.token_id is not None:
            offset = self._counter.add(self._bytes_in_text(token.token_id))
            self._waiting.append(PlacedToken(token, offset))
        reached = []
        while self._waiting and (token.finish_reason or self._waiting[0].offset <= self._text_length):
            first = self._waiting.popleft()
            reached.append(PlacedToken(first.token, min(first.offset, self._text_length)))
        return reached


def text_as_given(tokenizer: Tokenizer, text: str, ids: Ids) -> PromptText:
    """Places a prompt's tokens in the text that they were made from. A BOS that was added to it stands at 0."""
    encoding = tokenizer.pretrained(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    added_count = len(ids) - len(encoding["input_ids"])
    offsets = [0] * added_count
    if "offset_mapping" not in encoding:  # a tokenizer that is written in Python has none
        decoded = text_of_ids(tokenizer, ids[added_count:])
        offsets += [min(offset, len(text)) for offset in decoded.offsets]
        return PromptText(text, offsets)
    previous_end = 0
    for start, end in encoding["offset_mapping"]:
        offsets.append(min(start, previous_end))  # a tokenizer may trim a token's leading space from its offsets
        previous_end = end
    return PromptText(text, offsets)


def text_of_ids(tokenizer: Tokenizer, ids: Ids) -> PromptText:
    """Writes out a prompt that came as token ids, with its special tokens."""
    pieces = [tokenizer.spelling.bytes_of(token) for token in ids]
    if ids and not tokenizer.spelling.decode(ids[:1]).startswith(" "):
        pieces[0] = pieces[0].removeprefix(b" ")  # SentencePiece puts it before every text
    counter = OffsetCounter()
    offsets = [counter.add(piece) for piece in pieces]
    return PromptText(b"".join(pieces).decode(errors="replace"), offsets)
