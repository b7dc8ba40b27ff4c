"""Tokenising a chat so that a message which spells a special token, such as `<|im_end|>`, stays text.

Before the template runs, `escape` puts a mark inside each such spelling. So the special tokens that are whole in the
rendered chat are the template's own. `encode` swaps those for aliases, takes the marks out, and uses a tokenizer that
knows the special tokens by their aliases alone. The chat is still tokenised in one piece, which matters: tokenizers
treat the start of a text, and the spaces around a special token, in ways of their own.
"""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from steerline_data.errors import SteerlineError

# No message holds these. They have no letter, space or quote for a template's filters to change.
MARK = f"@{secrets.randbits(64)}@"
_ALIAS = f"@{secrets.randbits(64)}.{{}}@"


class SpecialTokens:
    def __init__(self, tokenizer: Any, turn_markers: Collection[int]) -> None:
        """`turn_markers` count as special, whatever the tokenizer calls them."""
        self._tokenizer = tokenizer
        self._added: Mapping[int, Any] = tokenizer.added_tokens_decoder
        named = {*tokenizer.all_special_ids, *turn_markers}
        self._ids = {token.content: id for id, token in self._added.items() if token.special or id in named}
        spellings = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._whole = re.compile(f"(?:{spellings})(?!{MARK})")
        self._first_character = re.compile(f"(?={spellings}).", re.DOTALL)
        self._beginnings = {name[:end] for name in self._ids for end in range(1, len(name))}
        self._longest = max(map(len, self._ids), default=0)

    def spelled_in(self, text: str) -> list[str]:
        return self._whole.findall(text)

    def escape(self, value: Any, but: Collection[str] = ()) -> Any:
        """Marks the special tokens in every string of a JSON value, except those in `but`."""
        if isinstance(value, Mapping):
            return {self.escape(key, but): self.escape(member, but) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(member, but) for member in value]
        if not isinstance(value, str):
            return value
        spared = tuple(but)
        text = self._first_character.sub(lambda at: at[0] + MARK * (not value.startswith(spared, at.start())), value)
        # A token that begins at the end of this string could be completed by the next part of the message.
        end = len(text.rstrip())
        if any(text[start:end] in self._beginnings for start in range(max(end - self._longest, 0), end)):
            return text[:end] + MARK + text[end:]
        return text

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        aliased, real_ids = self._aliased
        found = [one.ids for one in aliased.encode_batch([self._with_aliases(text) for text in texts])]
        # A Unigram vocabulary holds its special tokens as ordinary pieces too.
        reached = {id for ids in found for id in ids if id not in real_ids} - {self._tokenizer.unk_token_id}
        for name, id in self._ids.items():
            if id in reached and len(name) > 1:
                raise SteerlineError(f"a message holds {name!r}, which this tokenizer cannot write as text; remove it")
        return [[real_ids.get(id, id) for id in ids] for ids in found]

    def offsets(self, text: str, places: Sequence[range]) -> tuple[list[tuple[int, int]], list[range]]:
        """Where each of the text's tokens starts and ends, and the places in the same terms."""
        moved = [range(*(len(self._with_aliases(text[:at])) for at in (one.start, one.stop))) for one in places]
        return self._aliased[0].encode(self._with_aliases(text)).offsets, moved

    def _with_aliases(self, text: str) -> str:
        """Asks the real tokenizer which spellings are tokens: some are so only after a space, or as a whole word."""
        real = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        places = zip(real.ids, real.offsets, strict=True)
        tokens = {(id, at) for id, span in places if id in self._added for at in range(*span)}

        def swap(spelling: re.Match[str]) -> str:
            id = self._ids[spelling[0]]
            return _ALIAS.format(id) if (id, spelling.start()) in tokens else spelling[0]

        return self._whole.sub(swap, text).replace(MARK, "")

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """The tokenizer, which shares the real one's vocabulary, and the real ids of its added tokens."""
        if not self._tokenizer.is_fast:
            raise SteerlineError(
                "a message spells a special token, and only a tokenizer with a tokenizer.json can keep that as text; "
                "remove it, or send token ids"
            )
        real = self._tokenizer.backend_tokenizer
        aliased = tokenizers.Tokenizer(real.model)
        aliased.normalizer, aliased.pre_tokenizer = real.normalizer, real.pre_tokenizer
        added = {
            id: tokenizers.AddedToken(
                _ALIAS.format(id) if token.content in self._ids else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id, token in self._added.items()
        }
        aliased.add_tokens(list(added.values()))
        return aliased, {aliased.token_to_id(token.content): id for id, token in added.items()}
