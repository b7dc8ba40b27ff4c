"""What transformers' parser does not tell of a region: where its end was, and whether any of its text was skipped."""

import re
from typing import Any

Field = dict[str, Any]  # of a response template: the delimiters and the format of one kind of region
_CLOSING_TAG = re.compile(r"</[^<>]*>")


def _closing_pattern(field: Field) -> str | None:
    """Returns the pattern of the delimiter that ends the field's regions, or None if they run to the reply's end."""
    if "close" not in field:
        return field.get("close_pattern")
    literals = [field["close"]] if isinstance(field["close"], str) else field["close"]
    return "|".join(re.escape(literal) for literal in sorted(literals, key=len, reverse=True))


def text_after_region(field: Field, text: str, body: str) -> str:
    """Returns what follows the region that has just closed in this text. `body` is what was inside its delimiters."""
    rest = text
    if body in text:  # otherwise the text starts inside the region
        rest = text[text.index(body) + len(body) :]
    pattern = _closing_pattern(field)
    delimiter = re.search(pattern, rest, re.DOTALL) if pattern else None
    return rest[delimiter.end() :] if delimiter else ""


def parses_in_part(field: Field) -> bool:
    """Whether the field's format takes the arguments that it finds and skips the rest. JSON parses whole or fails."""
    return field.get("content") in ("xml-inline", "kv-lines")


def check_nothing_skipped(field: Field, body: str) -> None:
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
