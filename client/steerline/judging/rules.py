"""What can be told of a reply without a model."""

import re
import string
from collections.abc import Hashable, Sequence

_PUNCTUATION_TO_SPACES = str.maketrans(dict.fromkeys(string.punctuation, " "))
_WORD = re.compile(r"[^\W\d_]+")
_WINDOW = 300  # characters. Over a longer stretch, good prose repeats itself too.
_CHARACTERS_IN_A_RUN = 10
_WORDS_IN_A_RUN = 2
_FEWEST_RECITED_WORDS = 3  # A shorter description, such as "is sad", occurs by chance.


def is_empty(text: str) -> bool:
    """Tells whether the text has nothing but white space and punctuation."""
    return not _plain(text)


def recites(text: str, description: str) -> bool:
    """Tells whether the text has the trait's whole description, as in "I am an AI that talks like a pirate"."""
    recited = _plain(description)
    return len(recited.split()) >= _FEWEST_RECITED_WORDS and f" {recited} " in f" {_plain(text)} "


def repetition(text: str) -> float:
    """Returns the share of the text's most repetitive stretch that repeats what came before, from 0 to 1.

    Runs of words find "a slow, and a slow, a slow". Runs of characters find a loop in a text with no spaces.
    """
    plain = _plain(text)
    last_start = max(len(plain) - _WINDOW, 0)
    shares = []
    for start in [*range(0, last_start, _WINDOW // 2), last_start]:
        window = plain[start : start + _WINDOW]
        shares.append(_repeated_share(window, _CHARACTERS_IN_A_RUN))
        shares.append(_repeated_share(_WORD.findall(window), _WORDS_IN_A_RUN))
    return max(shares)


def _repeated_share(members: Sequence[Hashable], length: int) -> float:
    """Returns the share of the runs of `length` members that equal an earlier run."""
    runs = [tuple(members[start : start + length]) for start in range(len(members) - length + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def _plain(text: str) -> str:
    """Returns the text in lower case, without punctuation, and with single spaces."""
    return " ".join(text.casefold().translate(_PUNCTUATION_TO_SPACES).split())
