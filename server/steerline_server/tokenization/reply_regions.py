"""What transformers' parser does not tell of a region: where its end was, and whether any of its text was skipped."""

import re
from typing import TypedDict

_CLOSING_TAG = re.compile(r"</[^<>]*>")


class ContentArguments(TypedDict, total=False):
    tag_pattern: str  # in the format "xml-inline", it matches one argument
    line_sep: str  # in "kv-lines", it stands between two arguments
    kv_sep: str  # and this between an argument's name and its value


class RegionFormat(TypedDict, total=False):
    """One of a response template's `fields`: the delimiters and the format of one kind of region."""

    open: str | list[str]
    open_pattern: str
    close: str | list[str]
    close_pattern: str
    repeats: bool
    content: str  # the format of what is inside the delimiters, such as "json"
    content_args: ContentArguments
    transform: object


def _closing_pattern(field: RegionFormat) -> str | None:
    """Returns the pattern of the delimiter that ends the field's regions, or None if they run to the reply's end."""
    if "close" not in field:
        return field.get("close_pattern")
    close = field["close"]
    literals = [close] if isinstance(close, str) else close
    return "|".join(re.escape(literal) for literal in sorted(literals, key=len, reverse=True))


def text_after_region(field: RegionFormat, text: str, body: str) -> str:
    """Returns what follows the region that has just closed in this text. `body` is what was inside its delimiters."""
    rest = text
    if body in text:  # otherwise the text starts inside the region
        rest = text[text.index(body) + len(body) :]
    pattern = _closing_pattern(field)
    delimiter = re.search(pattern, rest, re.DOTALL) if pattern else None
    return rest[delimiter.end() :] if delimiter else ""


def parses_in_part(field: RegionFormat) -> bool:
    """Returns whether the format takes the arguments that it finds and skips the rest. JSON parses whole or fails."""
    return field.get("content") in ("xml-inline", "kv-lines")


def check_nothing_skipped(field: RegionFormat, body: str) -> None:
    """Raises ValueError if the body has text that is in none of its arguments, or two arguments that ran together."""
    options = field.get("content_args", {})
    skipped = ""
    if field.get("content") == "xml-inline":
        argument = re.compile(options["tag_pattern"], re.DOTALL)
        for match in argument.finditer(body):
            if "value" in argument.groupindex and argument.search(body, match.start("value"), match.end()):
                raise ValueError("an argument lacks its closing tag")
        skipped = _CLOSING_TAG.sub("", argument.sub("", body))  # some templates leave `</function>` in the body
    elif field.get("content") == "kv-lines":
        lines = body.split(options.get("line_sep", "\n"))
        skipped = "".join(line for line in lines if options.get("kv_sep", ":") not in line)
    if re.search(r"\w", skipped):
        raise ValueError("the call has text that is in no argument")
