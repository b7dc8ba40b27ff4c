"""The tokens of each choice when it is joined to a prompt, without tokenising all of the prompt for each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Choice
from steerline_server.engines.tokens import Ids, common_prefix

Encode = Callable[[Iterable[str]], Iterator[Ids]]
_TAIL_TOKENS = 32
_ANCHOR_TOKENS = 8
_ANCHOR_CHARACTERS = 32


def join_choices(
    text: str, alone: Ids, choices: Sequence[str], encode: Encode, decode: Callable[[Ids], str]
) -> tuple[Ids, list[Ids]]:
    """The tokens of `text` that survive every choice, and each choice's after them. `alone` is all of the text's.

    The choices are joined to a tail of the text. Cutting it off can change its first tokens, and a choice its last.
    If a run of tokens between those is untouched by both, the tail stands for the whole; if not, it is doubled.
    """
    # Tokenizers group digits, and white space, by the whole run, so a choice can reach back to the run's start.
    run = len(text) - min(len(text.rstrip()), len(text.rstrip("0123456789")))
    count = _TAIL_TOKENS
    while count < len(alone):
        size = len(decode(alone[-count:]))
        count *= 2
        if size >= run + _ANCHOR_CHARACTERS:
            [ids] = encode([tail := text[-size:]])
            shared = common_prefix(ids[::-1], alone[::-1])
            if shared >= _ANCHOR_TOKENS:
                lost, endings = _join(tail, ids, choices, encode)
                if lost <= shared - _ANCHOR_TOKENS:
                    return alone[: len(alone) - lost], endings
    lost, endings = _join(text, alone, choices, encode)
    return alone[: len(alone) - lost], endings


def _join(text: str, alone: Ids, choices: Sequence[str], encode: Encode) -> tuple[int, list[Ids]]:
    """How many of the text's last tokens some choice changes, and each choice's tokens from there on."""
    forks = []
    for joined in encode(text + choice for choice in choices):
        fork = common_prefix(alone, joined)
        forks.append((fork, joined[fork:]))
    kept = min(fork for fork, _ in forks)
    return len(alone) - kept, [alone[kept:fork] + rest for fork, rest in forks]


def check_distinct(choices: Sequence[Choice], endings: Sequence[Ids]) -> None:
    for choice, ids in zip(choices, endings, strict=True):
        if not ids:
            raise SteerlineError(f"choice {choice!r} has no tokens")
    for (shorter, first), (longer, second) in pairwise(sorted(zip(endings, choices, strict=True))):
        if longer[: len(shorter)] == shorter:
            raise SteerlineError(
                f"the tokens of choice {first!r} begin those of choice {second!r}, so their probabilities overlap; "
                "drop one, or end each choice with a mark such as a full stop"
            )
