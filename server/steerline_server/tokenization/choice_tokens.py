"""The tokens of each choice when it is joined to a prompt, without tokenising all of the prompt for each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Choice
from steerline_server.engines.tokens import Ids, common_prefix

Encode = Callable[[Iterable[str]], Iterator[Ids]]
_FIRST_TAIL_TOKENS = 32
# How much of a tail must be untouched, both by the cut before it and by the choices after it.
_ANCHOR_TOKENS = 8
_ANCHOR_CHARACTERS = 32


class PromptTokens(NamedTuple):
    context: Ids  # the prompt's tokens, less any last ones that a choice changes
    choices: tuple[Ids, ...]  # each choice's tokens after the context

    @property
    def length(self) -> int:
        """The most tokens that run through the model in a row. A choice's last token never does."""
        return len(self.context) + max(map(len, self.choices), default=1) - 1


def join_choices(
    text: str, text_ids: Ids, choices: Sequence[str], encode: Encode, decode: Callable[[Ids], str]
) -> PromptTokens:
    """Returns those of `text_ids` that survive every choice, and each choice's tokens after them.

    The choices are joined to a tail of the text. Cutting it off can change its first tokens, and a choice its last.
    If a run of tokens between those is untouched by both, the tail stands for the whole; if not, it is doubled.
    """
    for tail in _tails(text, text_ids, decode):
        [tail_ids] = encode([tail])
        shared_ending = common_prefix(tail_ids[::-1], text_ids[::-1])
        if shared_ending < _ANCHOR_TOKENS:
            continue
        joined = _join(tail, tail_ids, choices, encode)
        changed = len(tail_ids) - len(joined.context)
        if shared_ending - changed >= _ANCHOR_TOKENS:
            return PromptTokens(text_ids[: len(text_ids) - changed], joined.choices)
    return _join(text, text_ids, choices, encode)


def _tails(text: str, text_ids: Ids, decode: Callable[[Ids], str]) -> Iterator[str]:
    """Yields ever longer ends of the text."""
    # Tokenizers group digits, and white space, by the whole run, so a choice can reach back to the run's start.
    last_run = len(text) - min(len(text.rstrip()), len(text.rstrip("0123456789")))
    tokens = _FIRST_TAIL_TOKENS
    while tokens < len(text_ids):
        characters = len(decode(text_ids[-tokens:]))
        if characters >= last_run + _ANCHOR_CHARACTERS:
            yield text[-characters:]
        tokens *= 2


def _join(text: str, text_ids: Ids, choices: Sequence[str], encode: Encode) -> PromptTokens:
    """Tokenises all of `text` with each choice."""
    forks = []  # for each choice, how many of the text's tokens it leaves as they are
    rests = []  # and its tokens from there on
    for joined in encode(text + choice for choice in choices):
        leaves_all = joined[: len(text_ids)] == text_ids  # which is usual, and quick to see
        fork = len(text_ids) if leaves_all else common_prefix(text_ids, joined)
        forks.append(fork)
        rests.append(joined[fork:])
    kept = min(forks)
    endings = tuple(text_ids[kept:fork] + rest for fork, rest in zip(forks, rests, strict=True))
    return PromptTokens(text_ids[:kept], endings)


def check_distinct(choices: Sequence[Choice], endings: Sequence[Ids]) -> None:
    """Refuses a choice that has no tokens, or whose tokens begin another's."""
    for choice, ids in zip(choices, endings, strict=True):
        if not ids:
            raise SteerlineError(f"choice {choice!r} has no tokens")
    in_order = sorted(zip(endings, choices, strict=True))
    for (shorter, first), (longer, second) in pairwise(in_order):
        if longer[: len(shorter)] == shorter:
            raise SteerlineError(
                f"the tokens of choice {first!r} begin those of choice {second!r}, so their probabilities overlap; "
                "drop one, or end each choice with a mark such as a full stop"
            )
