"""Showing generations as they stream, shaded by the first monitor's reading."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from steerline import Monitor, Prompt, Steer, Token
from steerline_cli.output.terminal import visible
from steerline_data.prompt import message_text

_LOW, _HIGH = (235, 242, 250), (240, 130, 30)  # pale blue to orange: they differ in lightness as well as hue


class _Column(NamedTuple):
    title: str
    gated: set[int]  # the steers whose acting is underlined
    tokens: list[Token]


def show_streams(
    prompt: Prompt,
    streams: Sequence[tuple[str, Sequence[Steer], Iterator[Token]]],
    monitors: Sequence[Monitor],
    sample: int | None = None,  # which of several
) -> None:
    """One column for each title, steers and stream. Outside a terminal, prints only the finished view."""
    console = Console(highlight=False)
    said = prompt.text or (message_text(prompt.messages[-1]) if prompt.messages else f"{len(prompt.token_ids)} tokens")
    name = prompt.id if sample is None else f"{prompt.id}, sample {sample}"
    console.print(Text(visible(f"[{name}] {said}"), style="bold"))
    columns = [_Column(title, {at for at, one in enumerate(steers) if one.when}, []) for title, steers, _ in streams]
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for step in zip_longest(*(stream for *_, stream in streams)):
            for (*_, tokens), token in zip(columns, step, strict=True):
                tokens += [token] if token else []
            if console.is_terminal:
                live.update(_view(prompt.prefill, columns, monitors), refresh=True)
    console.print(_view(prompt.prefill, columns, monitors), "", soft_wrap=len(columns) == 1)


def _view(prefill: str, columns: Sequence[_Column], monitors: Sequence[Monitor]) -> RenderableType:
    readings = [token.readings[0] for column in columns for token in column.tokens if monitors]
    low, high = min(readings, default=0), max(readings, default=0)
    texts = []
    for _, gated, tokens in columns:
        text = Text.assemble((visible(prefill), "bold"))
        for token in tokens:
            shade = _shade((token.readings[0] - low) / (high - low or 1)) if monitors else ""
            text.append(visible(token.text), shade + " underline" * bool(gated.intersection(token.steers)))
            if token.monitor is not None:
                name, reading = monitors[token.monitor].vector, token.readings[token.monitor]
                text.append(visible(f" [stopped: {name} read {reading:.3g}]"), "bold")
        texts.append(text)
    body: RenderableType = texts[0]
    if len(texts) > 1:
        body = table = Table(expand=True)
        for column in columns:
            table.add_column(Text(visible(column.title)), ratio=1, overflow="fold")
        table.add_row(*texts)
    if not monitors:
        return body
    scale = [("  ", _shade(step / 4)) for step in range(5)]
    name = visible(f"{monitors[0].vector} at layer {monitors[0].layer}")
    return Group(body, Text.assemble(f"{name}: {low:.3g} ", *scale, f" {high:.3g}"))


def _shade(share: float) -> str:
    red, green, blue = (round(low + (high - low) * share) for low, high in zip(_LOW, _HIGH, strict=True))
    return f"black on rgb({red},{green},{blue})"
