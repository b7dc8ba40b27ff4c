"""Keeping the screen in line with a tab's state, which changes without knowing of any page."""

from collections.abc import Callable
from typing import TypeVar

from nicegui import ui

Value = TypeVar("Value")
_SECONDS = 0.1  # between two looks


def follow(read: Callable[[], Value], show: Callable[[Value], object]) -> None:
    """Calls `show` with what `read` gives: now, and whenever that changes. So it must give a snapshot."""
    shown = read()
    show(shown)

    def look() -> None:
        nonlocal shown
        value = read()
        if value != shown:
            shown = value
            show(value)

    ui.timer(_SECONDS, look)


def redraw(read: Callable[[], Value], draw: Callable[[Value], object]) -> None:
    """Draws elements from what `read` gives, and puts new ones in their place whenever that changes."""
    container = ui.element().classes("contents")

    def show(value: Value) -> None:
        container.clear()
        with container:
            draw(value)

    follow(read, show)


def show_while(element: ui.element, is_shown: Callable[[], object]) -> None:
    follow(lambda: bool(is_shown()), element.set_visibility)
