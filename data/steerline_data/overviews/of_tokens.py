"""A generation's tokens as the HTML that a notebook shows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from steerline_data.display import see_through_shade
from steerline_data.generating import Monitor, Token
from steerline_data.overviews.notebook import Column, Table, cell_text, render

_MOST_TOKENS = 2000


class _Piece(NamedTuple):
    text: str
    background: str | None
    details: str  # for a tooltip


class _Sample(NamedTuple):
    pieces: list[_Piece]
    footing: str


class _Scale(NamedTuple):
    """Runs from the lowest to the highest reading of the first monitor."""

    name: str
    lowest: float
    highest: float

    def background(self, token: Token) -> str | None:
        if not _has_a_reading(token):
            return None
        if self.highest == self.lowest:
            return see_through_shade(0)
        return see_through_shade((token.readings[0] - self.lowest) / (self.highest - self.lowest))


def tokens_html(tokens: Sequence[Token], monitors: Sequence[Monitor] = (), failure: Exception | None = None) -> str:
    """Returns each sample's text, shaded by the first monitor's reading, above a table of the tokens' numbers."""
    shown = sorted(tokens, key=lambda token: token.sample)[:_MOST_TOKENS]
    names = _reading_names(shown, monitors)
    readings = [token.readings[0] for token in shown if _has_a_reading(token)]
    scale = _Scale(names[0], min(readings), max(readings)) if readings else None

    numbers = sorted({token.sample for token in shown})
    samples = []
    for number in numbers:
        own = [token for token in shown if token.sample == number]
        pieces = []
        for token in own:
            background = scale.background(token) if scale else None
            pieces.append(_Piece(token.text, background, _details(token, names)))
        samples.append(_Sample(pieces, _footing(own, names, is_numbered=numbers != [0])))

    notes = []
    if len(shown) < len(tokens):
        notes.append(f"These are the first {len(shown):,} of {len(tokens):,} tokens.")
    if failure is not None:
        notes.append(f"The generation failed: {failure}")
    elif not tokens:
        notes.append("There are no tokens.")
    table = _table(shown, names)
    return render("tokens.html", samples=samples, scale=scale, shade=see_through_shade, notes=notes, table=table)


def _has_a_reading(token: Token) -> bool:
    return bool(token.readings) and math.isfinite(token.readings[0])


def _reading_names(tokens: Sequence[Token], monitors: Sequence[Monitor]) -> list[str]:
    """Returns a name for each of a token's readings. Without their monitors, they are numbered."""
    count = max((len(token.readings) for token in tokens), default=0)
    if len(monitors) != count:
        return [f"reading {index}" for index in range(count)]
    return [monitor.label for monitor in monitors]


def _details(token: Token, names: Sequence[str]) -> str:
    details = [f"id {token.token_id}"]
    if token.logprob is not None:
        details.append(f"logprob {token.logprob:.4g}")
    details += [f"{name}: {reading:.4g}" for name, reading in zip(names, token.readings, strict=False)]
    return ", ".join(details)


def _footing(tokens: Sequence[Token], names: Sequence[str], is_numbered: bool) -> str:
    """Says how long one sample is, and why it ended."""
    last = tokens[-1]
    count = sum(token.token_id is not None for token in tokens)
    footing = f"{count:,} token{'' if count == 1 else 's'}"
    if is_numbered:
        footing = f"sample {last.sample}: {footing}"
    if last.monitor is not None and last.monitor < len(last.readings):
        return f"{footing}; stopped, as {names[last.monitor]} read {last.readings[last.monitor]:.4g}"
    return f"{footing}; finish reason: {last.finish_reason}" if last.finish_reason else footing


def _table(tokens: Sequence[Token], names: Sequence[str]) -> Table:
    """Returns a row for each token, without the columns that are empty."""
    has_samples = any(token.sample for token in tokens)
    columns = [Column("sample", True), Column("text", False), Column("id", True), Column("logprob", True)]
    columns += [*(Column(name, True) for name in names), Column("steers that acted", False)]
    rows = []
    for token in tokens:
        readings = token.readings if len(token.readings) == len(names) else [None] * len(names)
        sample = token.sample if has_samples else None
        values = [sample, repr(token.text), token.token_id, token.logprob, *readings, token.steers or None]
        rows.append([cell_text(value) for value in values])
    filled = [place for place in range(len(columns)) if any(row[place] for row in rows)]
    return Table("", [columns[place] for place in filled], [[row[place] for place in filled] for row in rows])
