"""Showing generations as they stream, shaded by the first monitor's reading."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from steerline import Monitor, Prompt, Token

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a text must not be able to command the terminal
_LOW, _HIGH = (235, 242, 250), (240, 130, 30)  # pale blue to orange: they differ in lightness as well as hue


def show_streams(
    prompt: Prompt, streams: Mapping[str, Iterator[Token]], monitors: Sequence[Monitor], gated: set[int]
) -> None:
    """One column for each stream. Outside a terminal, prints only the finished view."""
    console = Console(highlight=False)
    said = prompt.text or (prompt.messages[-1]["content"] if prompt.messages else f"{len(prompt.token_ids)} tokens")
    console.print(Text(_visible(f"[{prompt.id}] {said}"), style="bold"))
    columns: dict[str, list[Token]] = {title: [] for title in streams}
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for step in zip_longest(*streams.values()):
            for tokens, token in zip(columns.values(), step, strict=True):
                tokens += [token] if token else []
            if console.is_terminal:
                live.update(_view(prompt.prefill, columns, monitors, gated), refresh=True)
    console.print(_view(prompt.prefill, columns, monitors, gated), "", soft_wrap=len(columns) == 1)


def _view(
    prefill: str, columns: Mapping[str, list[Token]], monitors: Sequence[Monitor], gated: set[int]
) -> RenderableType:
    readings = [token.readings[0] for tokens in columns.values() for token in tokens if monitors]
    low, high = min(readings, default=0), max(readings, default=0)
    texts = []
    for tokens in columns.values():
        text = Text.assemble((_visible(prefill), "bold"))
        for token in tokens:
            shade = _shade((token.readings[0] - low) / (high - low or 1)) if monitors else ""
            text.append(_visible(token.text), shade + " underline" * bool(gated.intersection(token.steers)))
            if token.monitor is not None:
                name, reading = monitors[token.monitor].vector, token.readings[token.monitor]
                text.append(_visible(f" [stopped: {name} read {reading:.3g}]"), "bold")
        texts.append(text)
    body: RenderableType = texts[0]
    if len(texts) > 1:
        body = table = Table(expand=True)
        for title in columns:
            table.add_column(title, ratio=1, overflow="fold")
        table.add_row(*texts)
    if not monitors:
        return body
    scale = [("  ", _shade(step / 4)) for step in range(5)]
    name = _visible(f"{monitors[0].vector} at layer {monitors[0].layer}")
    return Group(body, Text.assemble(f"{name}: {low:.3g} ", *scale, f" {high:.3g}"))


def _shade(share: float) -> str:
    red, green, blue = (round(low + (high - low) * share) for low, high in zip(_LOW, _HIGH, strict=True))
    return f"black on rgb({red},{green},{blue})"


def _visible(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
