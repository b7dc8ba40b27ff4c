"""Showing users' text so that it stays text, in a terminal, a page or a figure."""

import re

# Control characters but tab and line feed; those that reorder a line; and what UTF-8 or XML cannot hold.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_BREAKS = re.compile(r"[\t\n\u2028\u2029]")
# Red, green and blue. The two differ in lightness as well as in hue.
_PALE_BLUE = (235, 242, 250)
_ORANGE = (240, 130, 30)
_MOST_OPAQUE = 0.65  # through which both black and white text can be read


def visible(text: str) -> str:
    """Writes each character that would act, and not show, as its escape."""
    return _UNSAFE.sub(_escaped, text)


def on_one_line(text: str) -> str:
    """Does as `visible`, and to tabs and line breaks too."""
    return _BREAKS.sub(_escaped, visible(text))


def shade(share: float) -> str:
    """Returns a token's background, that share of the way from pale blue to orange, as CSS and rich both read it."""
    red, green, blue = (round(low + (high - low) * share) for low, high in zip(_PALE_BLUE, _ORANGE, strict=True))
    return f"rgb({red},{green},{blue})"


def see_through_shade(share: float) -> str:
    """Returns a CSS background for a page that may be light or dark: none at 0, and mostly orange at 1."""
    red, green, blue = _ORANGE
    return f"rgba({red},{green},{blue},{_MOST_OPAQUE * share:.2f})"


def shaded_style(share: float) -> str:
    """Returns rich's style for a token on that `shade`."""
    return f"black on {shade(share)}"


def _escaped(match: re.Match[str]) -> str:
    return repr(match[0])[1:-1]
