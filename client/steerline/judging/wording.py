"""How a trait's description is put to the models that judge, and which of its words prove nothing."""

import re

_SUBJECT = re.compile(
    r"(?:(?:the|this|an?) (?:assistant|model|ai|speaker|writer|text|reply|response|answer)|it) ", re.I
)
_VERB_PHRASE = re.compile(
    r"(?:(?:always|never|often|sometimes|\w+ly) )*"
    r"(?:can|cannot|will|\w+n't|(?!this |his |its )\w*[^\Ws]s|\w+sses)\b(?! (?:are|have|must|should)\b)",
    re.I,
)
_MANNER = re.compile(r"\b(?:like|in|as|with|using|uses)\b(.+)", re.I)
_SUBJECT_MATTER = re.compile(
    r"""["“`]|\b(?:about|bring|mention|relat|obsess|topic|interest|fascinat|love|says)""", re.I
)
_COMMON_WORDS = {"every", "each", "only", "that", "their", "very", "with", "word", "reply", "answer", "sentence"}
_MOST_NAMES = 4  # A longer description has ordinary words too, which a reply may well use.
_ENDING_LETTERS = 2
_SHORTEST_STEM = 5
_CLAUSE = re.compile(r"[^.,:;!?\n]+[.,:;!?\n]*|[.,:;!?\n]+")


def hypothesis(description: str) -> str:
    """Returns what a reply with the trait should entail."""
    phrase = _verb_phrase(description)
    return f"This text {phrase}." if phrase else f"{description.rstrip('.')}."


def system_prompt(description: str) -> str:
    phrase = _verb_phrase(description)
    if phrase:
        return f"You are an assistant that {phrase}."
    return f"You are an assistant. This describes your replies: {description.rstrip('.')}."


def heading(description: str) -> str:
    """Returns what stands before a reply whose fluency is measured."""
    phrase = _verb_phrase(description)
    return f"Answer, by an assistant that {phrase}:" if phrase else f"Answer ({description.rstrip('.')}):"


def _verb_phrase(description: str) -> str | None:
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
    mention = re.compile(rf"\b(?:{'|'.join(map(_forms_of, names))})\b", re.I)
    return "".join(clause for clause in _CLAUSE.findall(text) if not mention.search(clause)).strip()


def _forms_of(name: str) -> str:
    """Returns a pattern for a word and its kin, such as "palindromic". A short one has only its plural."""
    stem = name[:-_ENDING_LETTERS]
    return rf"{stem}\w*" if len(stem) >= _SHORTEST_STEM else f"{name}s?"


def _names_of_manner(description: str) -> list[str]:
    """Returns, in the singular, the longer words after "like", "in" and so on: "capital" and "letter", or "pirate"."""
    manner = _MANNER.search(description)
    if not manner or _SUBJECT_MATTER.search(description):
        return []
    words = [word.removesuffix("s") for word in re.findall(r"\w{4,}", manner[1].lower())]
    names = [word for word in words if word not in _COMMON_WORDS]
    return names if len(names) <= _MOST_NAMES else []
