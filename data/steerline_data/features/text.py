"""Features as lines of text, whose tokens are shaded by colour or, where there is none, by a mark after each."""

import math
from collections.abc import Iterable, Sequence

from rich.text import Text

from steerline_data.display import on_one_line, shaded_style
from steerline_data.features.contexts import Context, Piece
from steerline_data.features.record import Feature

_MARKS = "░▒▓█"  # for up to a quarter of the feature's highest activation, up to a half, and so on
_LEGEND_STRENGTHS = (0.25, 0.5, 0.75, 1)


def as_text(title: str, notes: Sequence[str], features: Iterable[Feature], coloured: bool) -> Text:
    lines = [Text(on_one_line(title), "bold")]
    lines += [Text(on_one_line(note)) for note in notes]
    lines.append(_legend(coloured))
    for feature in features:
        lines += [Text(), *_lines_of(feature, coloured)]
    return Text("\n").join(lines)


def _legend(coloured: bool) -> Text:
    if not coloured:
        return Text(
            f"After a token, {' '.join(_MARKS)} mean up to 25, 50, 75 and 100% of its feature's highest activation."
        )
    swatches = [(f" {strength:.0%} ", shaded_style(strength)) for strength in _LEGEND_STRENGTHS]
    return Text.assemble(*swatches, " of a feature's highest activation")


def _lines_of(feature: Feature, coloured: bool) -> list[Text]:
    lines = [Text.assemble((f"Feature {feature.number}.", "bold"), " ", feature.activity)]
    if feature.promotes:
        lines.append(Text("Promotes " + " ".join(f"'{on_one_line(token)}'" for token in feature.promotes)))
    for heading, contexts in feature.contexts_by_heading.items():
        lines.append(Text(heading))
        lines += [_context_line(feature, context, coloured) for context in contexts]
    return lines


def _context_line(feature: Feature, context: Context, coloured: bool) -> Text:
    line = Text(f"{context.activation:8.4g}  ")
    if context.start > 0:
        line.append("…")
    for piece in context.pieces:
        strength = feature.strength(piece)
        line.append(_coloured(piece, strength) if coloured else _marked(piece, strength))
    line.append(f"  (id {on_one_line(context.id)})", "dim")
    return line


def _coloured(piece: Piece, strength: float) -> Text:
    style = shaded_style(strength) if strength else ""
    if piece.is_peak:
        style += " bold underline"
    return Text(on_one_line(piece.text), style)


def _marked(piece: Piece, strength: float) -> Text:
    """Returns such as ` goal▒` or, for the peak, ` [goal]█`."""
    text = on_one_line(piece.text)
    if piece.is_peak:
        word = text.lstrip(" ") or text
        text = f"{text.removesuffix(word)}[{word}]"
    if strength:
        text += _MARKS[math.ceil(strength * len(_MARKS)) - 1]
    return Text(text)
