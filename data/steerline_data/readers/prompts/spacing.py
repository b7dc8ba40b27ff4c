"""Where a text and what follows it need a space between them."""

import re
import unicodedata

# Thai, Lao, Tibetan and Burmese; Khmer; Chinese and Japanese.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]")


def space_between(text: str, answer: str) -> str:
    """Returns a space where two words would otherwise run together, and else nothing."""
    ends_a_word = unicodedata.category(text[-1:] or " ")[0] in "LMN" and not _UNSPACED.match(text[-1])
    closes = any(text.endswith(mark) and text.count(mark) % 2 == 0 for mark in ('"', "**"))
    ends = ends_a_word or closes or text.endswith(tuple(".,?!:;)]=%\u201d\u2026\u061f\u0964"))
    return " " if ends and not answer[0].isspace() and answer[0] not in ".,?!:;)" else ""
