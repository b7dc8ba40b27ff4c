"""Where a text and what follows it need a space between them."""

import re
import unicodedata

# Scripts without spaces between their words: Thai, Lao, Tibetan and Burmese; Khmer; Chinese and Japanese.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]")
_WORD_CATEGORIES = ("L", "M", "N")  # Unicode's letters, marks and numbers
# The last four are a closing quote, an ellipsis, Arabic's question mark and Devanagari's full stop.
_SPACE_AFTER = tuple(".,?!:;)]=%\u201d\u2026\u061f\u0964")
_NO_SPACE_BEFORE = ".,?!:;)"
_PAIRED_MARKS = ('"', "**")  # each opens and closes alike, so only its count tells which it does


def space_between(text: str, answer: str) -> str:
    """Returns a space where two words would otherwise run together, and else nothing."""
    if not _wants_space_after(text):
        return ""
    if answer[0].isspace() or answer[0] in _NO_SPACE_BEFORE:
        return ""
    return " "


def _wants_space_after(text: str) -> bool:
    if not text:
        return False
    last = text[-1]
    if unicodedata.category(last).startswith(_WORD_CATEGORIES):
        return not _UNSPACED.match(last)
    closes_a_pair = any(text.endswith(mark) and text.count(mark) % 2 == 0 for mark in _PAIRED_MARKS)
    return closes_a_pair or last in _SPACE_AFTER
