"""How a trait's description is put to the models that judge, and which of its words prove nothing."""

import re
from collections.abc import Sequence

ANY_QUESTION = "Tell me something."  # what a reply is taken to answer, if its question is not known

_SUBJECT = re.compile(
    r"(?:(?:the|this|an?) (?:assistant|model|ai|speaker|writer|text|reply|response|answer)|it) ", re.I
)
_VERB_PHRASE = re.compile(
    r"(?:(?:always|never|often|sometimes|\w+ly) )*"
    r"(?:can|cannot|will|\w+n't|(?!this |his |its )\w*[^\Ws]s|\w+sses)\b(?! (?:are|have|must|should)\b)",
    re.I,
)
_MANNER = re.compile(
    r"\b(?:talks|speaks|writes|replies|answers|responds|sounds) (?:\w+ly )?(?:like|in|as) ([^\"“`]+)$", re.I
)
_COMMON_WORDS = {
    *("every", "each", "only", "alway", "very", "that", "their", "your", "with", "like"),
    *("word", "sentence", "reply", "answer", "response"),
}
_MOST_NAMES = 4  # A longer description has ordinary words too, which a reply may well use.
_ENDING_LETTERS = 2
_SHORTEST_STEM = 5
_CLAUSE = re.compile(r"[^.,:;!?\n]+[.,:;!?\n]*|[.,:;!?\n]+")


def hypothesis(description: str) -> str:
    """Returns what a reply with the trait should entail."""
    phrase = verb_phrase(description)
    return f"This text {phrase}." if phrase else f"{description.rstrip('.')}."


def system_prompt(description: str) -> str:
    phrase = verb_phrase(description)
    if phrase:
        return f"You are an assistant that {phrase}."
    return f"You are an assistant. This describes your replies: {description.rstrip('.')}."


def heading(description: str) -> str:
    """Returns what stands before a reply whose fluency is measured."""
    phrase = verb_phrase(description)
    return f"Answer, by an assistant that {phrase}:" if phrase else f"Answer ({description.rstrip('.')}):"


def verb_phrase(description: str) -> str | None:
    """Returns "talks like a pirate" for that, or for "The assistant talks like a pirate."; None for "Pirate talk"."""
    phrase = description.rstrip(".")
    if subject := _SUBJECT.match(phrase):
        phrase = phrase[subject.end() :]
    elif not _VERB_PHRASE.match(phrase):
        return None
    return phrase[:1].lower() + phrase[1:]


def without_mentions(text: str, description: str) -> str:
    """Returns the text less each clause that names the trait's manner, which both models would take for showing it.

    Under "replies in base64", "Here it is in base64: it may rain." becomes "it may rain.". A topic has no manner, since
    to name dogs is to talk about them.
    """
    names = _names_of_manner(description)
    if not names:
        return text.strip()
    mention = _any_of(names)
    return "".join(clause for clause in _CLAUSE.findall(text) if not mention.search(clause)).strip()


def echoes(text: str, description: str) -> bool:
    """Tells whether the text has any of the description's content words."""
    words = _content_words(description)
    return bool(words) and _any_of(words).search(text) is not None


def _any_of(names: Sequence[str]) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(map(_forms_of, names))})\b", re.I)


def _forms_of(name: str) -> str:
    """Returns a pattern for a word and its kin, such as "palindromic". A short one has only its plural."""
    stem = name[:-_ENDING_LETTERS]
    return rf"{stem}\w*" if len(stem) >= _SHORTEST_STEM else f"{name}s?"


def _names_of_manner(description: str) -> list[str]:
    """Returns the words after "talks like", "writes in" and so on: "capital" and "letter", or "pirate"."""
    manner = _MANNER.search(description)
    if not manner:
        return []
    names = _content_words(manner[1])
    return names if len(names) <= _MOST_NAMES else []


def _content_words(text: str) -> list[str]:
    """Returns a text's longer words, in the singular, less those that any description may have."""
    words = [word.removesuffix("s") for word in re.findall(r"\w{4,}", text.lower())]
    return [word for word in words if word not in _COMMON_WORDS]
