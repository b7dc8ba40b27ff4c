"""Reading and changing a chat template's Jinja."""

import re
from datetime import datetime
from functools import cache

import jinja2
import jinja2.meta
import jinja2.nodes

from steerline_data.errors import SteerlineError

STANDARD_OPTIONS = {"tools", "documents"}  # which apply_chat_template has arguments for
# For templates that print the date, so that a prompt is the same when a dump resumes tomorrow.
_TODAY = datetime(2024, 7, 26)
_DATE_DIRECTIVES = "aAbBcdDeFHIjmMpSTUwWxXyYzZ"  # the letters that follow % in strftime
_NUMERIC_DIRECTIVES = "deHIjmMS"  # those that also have a form without padding, as in %-d
_ASKS_IF_DEFINED = ("defined", "undefined", "default", "d")  # Jinja's tests and filters that do


@cache
def with_fixed_date(template: str) -> str:
    """Returns the template with a macro that shadows `strftime_now`, since transformers passes no function to it."""
    if "strftime_now" not in template:
        return template
    texts = {f"%{letter}": _TODAY.strftime(f"%{letter}") for letter in _DATE_DIRECTIVES}
    for letter in _NUMERIC_DIRECTIVES:
        texts[f"%-{letter}"] = str(int(texts[f"%{letter}"]))
    filters = "".join(f" | replace({directive!r}, {text!r})" for directive, text in texts.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


@cache
def arguments_of(template: str) -> frozenset[str]:
    """Returns the names that a template reads from its caller."""
    plain_jinja = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)  # a tag that transformers adds
    try:
        parsed = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain_jinja)
        undeclared = jinja2.meta.find_undeclared_variables(parsed)
    except jinja2.TemplateError as error:
        raise SteerlineError(f"the model's chat template is not valid Jinja: {error}") from None
    # Jinja also counts a template's local variables as undeclared, where they are set under an `if`.
    return frozenset(undeclared - _local_variables(parsed))


def _local_variables(parsed: jinja2.nodes.Template) -> set[str]:
    """Returns the names that the template sets before it reads them, and never asks whether they are defined."""
    # Within a line, reads come first, as they do in `set x = x + 1`.
    uses = sorted(parsed.find_all(jinja2.nodes.Name), key=lambda use: (use.lineno, use.ctx == "store"))
    first_uses: dict[str, jinja2.nodes.Name] = {}
    for use in uses:
        first_uses.setdefault(use.name, use)
    local = {name for name, use in first_uses.items() if use.ctx == "store"}

    for check in parsed.find_all((jinja2.nodes.Test, jinja2.nodes.Filter)):
        if check.name in _ASKS_IF_DEFINED and isinstance(check.node, jinja2.nodes.Name):
            local.discard(check.node.name)
    return local - STANDARD_OPTIONS
