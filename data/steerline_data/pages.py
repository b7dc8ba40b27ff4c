"""Filling the templates of HTML pages, in which users' text stays text."""

import jinja2

from steerline_data.display import on_one_line, visible


def environment(package: str) -> jinja2.Environment:
    """Returns what renders the files in the package's folder `templates`. It escapes every value."""
    made = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        finalize=_visible_if_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters["on_one_line"] = on_one_line
    return made


def _visible_if_text(value: object) -> object:
    """Makes unseen characters visible in a user's text. Markup, a subclass of str, is ours and stays as it is."""
    return visible(value) if type(value) is str else value
