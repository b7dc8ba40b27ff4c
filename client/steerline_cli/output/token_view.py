"""Showing shaded tokens: generations as they stream, by the first monitor's reading, and features' contexts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from steerline import Monitor, Prompt, Steer, Token
from steerline_data.display import shaded_style, visible
from steerline_data.features.report import Features
from steerline_data.features.text import as_text
from steerline_data.prompt import message_text

_LEGEND_SHARES = (0, 0.25, 0.5, 0.75, 1)


@dataclass(frozen=True)
class TextColumn:
    """One generation on the screen."""

    title: str
    steers: Sequence[Steer]
    stream: Iterator[Token]
    tokens: list[Token] = field(default_factory=list)  # those that have come so far


def show_columns(
    prompt: Prompt, columns: Sequence[TextColumn], monitors: Sequence[Monitor], sample: int | None = None
) -> None:
    """Reads the columns' streams in step, and draws them side by side. Outside a terminal, prints only the end.

    `sample` is given where the prompt has several, and says which this is.
    """
    console = Console(highlight=False)
    console.print(Text(visible(_heading(prompt, sample)), style="bold"))
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for step in zip_longest(*(column.stream for column in columns)):
            for column, token in zip(columns, step, strict=True):
                if token is not None:
                    column.tokens.append(token)
            if console.is_terminal:
                live.update(_view(prompt.prefill, columns, monitors), refresh=True)
    console.print(_view(prompt.prefill, columns, monitors), "", soft_wrap=len(columns) == 1)


def _heading(prompt: Prompt, sample: int | None) -> str:
    name = prompt.id if sample is None else f"{prompt.id}, sample {sample}"
    if prompt.text:
        return f"[{name}] {prompt.text}"
    if prompt.messages:
        return f"[{name}] {message_text(prompt.messages[-1])}"
    return f"[{name}] {len(prompt.token_ids)} tokens"


@dataclass(frozen=True)
class _ColourScale:
    """Runs from the lowest to the highest reading that the first monitor has on the screen."""

    lowest: float
    highest: float

    @classmethod
    def of(cls, columns: Sequence[TextColumn]) -> "_ColourScale":
        readings = [token.readings[0] for column in columns for token in column.tokens]
        return cls(min(readings, default=0), max(readings, default=0))

    def style(self, token: Token) -> str:
        if self.highest == self.lowest:
            return shaded_style(0)
        return shaded_style((token.readings[0] - self.lowest) / (self.highest - self.lowest))

    def legend(self, monitor: Monitor) -> Text:
        name = visible(monitor.label)
        swatches = [("  ", shaded_style(share)) for share in _LEGEND_SHARES]
        return Text.assemble(f"{name}: {self.lowest:.3g} ", *swatches, f" {self.highest:.3g}")


def _view(prefill: str, columns: Sequence[TextColumn], monitors: Sequence[Monitor]) -> RenderableType:
    scale = _ColourScale.of(columns) if monitors else None
    texts = [_styled_text(prefill, column, monitors, scale) for column in columns]
    body = texts[0] if len(columns) == 1 else _side_by_side(columns, texts)
    if scale is None:
        return body
    return Group(body, scale.legend(monitors[0]))


def _side_by_side(columns: Sequence[TextColumn], texts: Sequence[Text]) -> Table:
    table = Table(expand=True)
    for column in columns:
        table.add_column(Text(visible(column.title)), ratio=1, overflow="fold")
    table.add_row(*texts)
    return table


def _styled_text(prefill: str, column: TextColumn, monitors: Sequence[Monitor], scale: _ColourScale | None) -> Text:
    """Returns the column's text so far. A token is underlined if a gated steer acted on it."""
    text = Text.assemble((visible(prefill), "bold"))
    gated_steers = {index for index, steer in enumerate(column.steers) if steer.when}
    for token in column.tokens:
        style = scale.style(token) if scale else ""
        if gated_steers.intersection(token.steers):
            style += " underline"
        text.append(visible(token.text), style)
        if token.monitor is not None:
            name = monitors[token.monitor].name
            reading = token.readings[token.monitor]
            text.append(visible(f" [stopped: {name} read {reading:.3g}]"), "bold")
    return text


def show_features(features: Features) -> None:
    """Prints them in colour where the terminal has enough colours to tell the shades apart, and else with marks."""
    console = Console(highlight=False)
    coloured = console.color_system in ("256", "truecolor") and not console.no_color
    console.print(as_text(features.title, features.notes, features.values(), coloured), soft_wrap=True)
