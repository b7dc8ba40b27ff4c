"""Tokenising a chat so that a message which spells a special token, such as `<|im_end|>`, stays text.

Before the template runs, `escape` puts a mark inside each such spelling. So the special tokens that are whole in the
rendered chat are the template's own. `encode` swaps those for aliases, takes the marks out, and uses a tokenizer that
knows the special tokens by their aliases alone. The chat is still tokenised in one piece, which matters: tokenizers
treat the start of a text, and the spaces around a special token, in ways of their own.
"""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import tokenizers

from steerline_data.errors import SteerlineError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# No message holds these. They have no letter, space or quote for a template's filters to change.
MARK = f"@{secrets.randbits(64)}@"
_ALIAS = f"@{secrets.randbits(64)}.{{}}@"  # the braces take a token's id
_MATCHES_NOTHING = "(?!)"


@dataclass(frozen=True)
class _AliasedTokenizer:
    tokenizer: tokenizers.Tokenizer  # shares the real one's vocabulary, and knows special tokens only by their aliases
    real_ids: dict[int | None, int]  # from its id of each added token to the real tokenizer's


class SpecialTokens:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", turn_markers: Collection[int]) -> None:
        """Takes `turn_markers` as special too, whatever the tokenizer calls them."""
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        special_ids = {*tokenizer.all_special_ids, *turn_markers}
        self._id_by_spelling: dict[str, int] = {
            token.content: id for id, token in self._added.items() if token.special or id in special_ids
        }
        spellings = sorted(self._id_by_spelling, key=len, reverse=True)  # so that the longest match wins
        any_spelling = "|".join(map(re.escape, spellings)) or _MATCHES_NOTHING
        self._unmarked_spelling = re.compile(f"(?:{any_spelling})(?!{MARK})")
        self._first_character = re.compile(f"(?={any_spelling}).", re.DOTALL)
        self._beginnings = {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
        self._longest = max(map(len, spellings), default=0)

    def spelled_in(self, text: str) -> list[str]:
        """Returns the special tokens that the text spells without a mark, in order."""
        return self._unmarked_spelling.findall(text)

    def escape(self, members: Mapping[str, object], spared: Collection[str] = ()) -> dict[str, object]:
        """Returns a JSON object with a mark in each special token of its keys and strings, except the `spared` ones."""
        return {self._escape_text(key, spared): self._escape_value(value, spared) for key, value in members.items()}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's tokens. Of the special tokens that it spells, only the unmarked ones become tokens."""
        aliased = self._aliased
        encodings = aliased.tokenizer.encode_batch([self._with_aliases(text) for text in texts])
        ids_by_text = [encoding.ids for encoding in encodings]
        self._check_none_came_from_text({id for ids in ids_by_text for id in ids if id not in aliased.real_ids})
        return [[aliased.real_ids.get(id, id) for id in ids] for ids in ids_by_text]

    def offsets(self, text: str, places: Sequence[range]) -> tuple[list[tuple[int, int]], list[range]]:
        """Returns where each of the text's tokens starts and ends, and `places`, ranges of the text's characters.

        Both count the characters of the text as it is tokenised: with aliases, and without marks.
        """

        def with_aliases(offset: int) -> int:
            return len(self._with_aliases(text[:offset]))

        moved_places = [range(with_aliases(place.start), with_aliases(place.stop)) for place in places]
        encoding = self._aliased.tokenizer.encode(self._with_aliases(text))
        return encoding.offsets, moved_places

    def _escape_value(self, value: object, spared: Collection[str]) -> object:
        if isinstance(value, str):
            return self._escape_text(value, spared)
        if isinstance(value, Mapping):
            return self.escape(value, spared)
        if isinstance(value, list | tuple):
            return [self._escape_value(member, spared) for member in value]
        return value

    def _escape_text(self, text: str, spared: Collection[str]) -> str:
        def mark(first_character: re.Match[str]) -> str:
            if text.startswith(tuple(spared), first_character.start()):
                return first_character.group()
            return first_character.group() + MARK

        marked = self._first_character.sub(mark, text)
        # A token that begins at the end of this string could be completed by the next part of the message.
        end = len(marked.rstrip())
        earliest_start = max(end - self._longest, 0)
        if any(marked[start:end] in self._beginnings for start in range(earliest_start, end)):
            return marked[:end] + MARK + marked[end:]
        return marked

    def _check_none_came_from_text(self, ordinary_ids: set[int]) -> None:
        """Refuses a text that became a special token anyway. A Unigram vocabulary holds them as ordinary pieces too."""
        for spelling, id in self._id_by_spelling.items():
            if id in ordinary_ids and id != self._tokenizer.unk_token_id and len(spelling) > 1:
                raise SteerlineError(
                    f"a message holds {spelling!r}, which this tokenizer cannot write as text; remove it"
                )

    def _with_aliases(self, text: str) -> str:
        """Returns the text with an alias for each unmarked special token, and without its marks."""
        # The real tokenizer says which spellings are tokens: some are so only after a space, or as a whole word.
        encoding = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        added_tokens_at: set[tuple[int, int]] = set()  # a token's id, and the offset of a character that it covers
        for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if id in self._added:
                added_tokens_at.update((id, offset) for offset in range(start, end))

        def alias(spelling: re.Match[str]) -> str:
            id = self._id_by_spelling[spelling.group()]
            if (id, spelling.start()) in added_tokens_at:
                return _ALIAS.format(id)
            return spelling.group()

        return self._unmarked_spelling.sub(alias, text).replace(MARK, "")

    @cached_property
    def _aliased(self) -> _AliasedTokenizer:
        if not self._tokenizer.is_fast:
            raise SteerlineError(
                "a message spells a special token, and only a tokenizer with a tokenizer.json can keep that as text; "
                "remove it, or send token ids"
            )
        real = self._tokenizer.backend_tokenizer
        aliased = tokenizers.Tokenizer(real.model)
        aliased.normalizer = real.normalizer
        aliased.pre_tokenizer = real.pre_tokenizer
        added = {
            id: tokenizers.AddedToken(
                _ALIAS.format(id) if token.content in self._id_by_spelling else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id, token in self._added.items()
        }
        aliased.add_tokens(list(added.values()))
        real_ids = {aliased.token_to_id(token.content): id for id, token in added.items()}
        return _AliasedTokenizer(aliased, real_ids)
