"""The pieces that every part uses.

Users' text goes only into labels and into the props of our own components. It never goes into `.props("...")`, which
parses its string, or into `ui.html` or `ui.markdown`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import TypeVar

from nicegui import ui

import steerline as sl
from steerline_play.page.following import follow, redraw, show_while
from steerline_play.work.jobs import Job, Status
from steerline_play.work.maps import Map

Field = TypeVar("Field", bound=ui.element)
Choice = TypeVar("Choice", bound=str)


def box(classes: str, tag: str = "div") -> ui.element:
    return ui.element(tag).classes(classes)


def text(content: str, classes: str = "") -> ui.label:
    return ui.label(sl.visible(content)).classes(classes)


def live_text(read: Callable[[], str], classes: str = "") -> ui.label:
    """Shows what `read` gives, and takes no room while that is empty."""
    label = text("", classes)

    def show(content: str) -> None:
        label.set_text(sl.visible(content))
        label.set_visibility(bool(content))

    follow(read, show)
    return label


def heading(content: str, level: int = 2) -> ui.label:
    return text(content, f"heading-{level}").props(f"role=heading aria-level={level}")


def sentence(message: str) -> str:
    """Makes a sentence of one of the SDK's messages, unless it starts with a name."""
    first_word, _, _ = message.partition(" ")
    if first_word.isalpha():
        message = message[0].upper() + message[1:]
    return message if not message or message.endswith((".", "?")) else f"{message}."


def outlined(field: Field) -> Field:
    return field.props("outlined dense hide-bottom-space")


def name_options(names: Sequence[str]) -> dict[str, str]:
    """Returns a select's options for users' names."""
    return {name: sl.visible(name) for name in names}


def main_button(label: str, on_click: Callable[[], object]) -> ui.button:
    """The lambda, here and below, keeps NiceGUI from passing the click's event to a function that could take it."""
    return ui.button(label, on_click=lambda: on_click(), color=None).props("unelevated no-caps").classes("main")


def quiet_button(label: str, on_click: Callable[[], object], icon: str | None = None) -> ui.button:
    button = ui.button(label, on_click=lambda: on_click(), icon=icon, color=None)
    return button.props("flat dense no-caps no-wrap").classes("quiet")


def icon_button(label: str, icon: str, on_click: Callable[[], object]) -> ui.button:
    button = quiet_button("", on_click, icon).props("round")
    button.props.update({"aria-label": label, "title": label})
    return button


def choices(
    labels: Mapping[Choice, str],
    read: Callable[[], Choice],
    choose: Callable[[Choice], object],
    lacks: Mapping[Choice, str],
) -> None:
    """Draws a row of buttons, of which one is pressed. Those that the model `lacks` are greyed, with the reasons."""
    with box("choices").props("role=group"):
        buttons = {choice: quiet_button(labels[choice], partial(choose, choice)) for choice in labels}

    def show(chosen: Choice) -> None:
        for choice, button in buttons.items():
            button.props["aria-pressed"] = "true" if choice == chosen else "false"

    follow(read, show)
    for choice, reason in lacks.items():
        if reason:
            buttons[choice].disable()
            text(reason, "note")


def job_status(job: Job, retry: Callable[[], object] | None = None) -> None:
    """Shows a job's progress with a way to stop it, or else its error with a way to try again; and its warnings.

    A job that comes from a form needs a `retry` that reads the form again.
    """
    with box("progress") as progress:
        live_text(lambda: _stage(job.status), "note").props("role=status")
        bar = ui.linear_progress(show_value=False, size="4px").props("rounded aria-label=Progress")
        follow(lambda: job.status, partial(_fill, bar))
        quiet_button("Stop", job.stop, icon="stop")
    show_while(progress, lambda: job.status.state == "running")

    with box("outcome") as outcome:
        live_text(lambda: sentence(job.status.error), "error").props("role=alert")
        live_text(lambda: "Stopped." if job.status.state == "stopped" else "", "note")
        again = quiet_button("Try again", retry or job.start_again, icon="refresh")
    show_while(again, lambda: job.can_start_again)
    show_while(outcome, lambda: job.status.state in ("stopped", "failed"))

    redraw(lambda: job.status.warnings, _warnings)


def _stage(status: Status) -> str:
    stage = status.stage[:1].upper() + status.stage[1:]
    return f"{stage}: {status.done:,} of {status.total:,}" if status.total else stage


def _fill(bar: ui.linear_progress, status: Status) -> None:
    bar.props["indeterminate"] = not status.total
    bar.set_value(status.done / status.total if status.total else 0)


def _warnings(messages: Sequence[str]) -> None:
    for message in messages:
        text(sentence(message), "warning")


class HeatMap(ui.element, component="heat_map.js"):
    def __init__(self, label: str, hint: str, on_pick: Callable[[int, int], object] | None = None) -> None:
        """`on_pick` is given the row and the column of a cell that is clicked."""
        super().__init__()
        self.props.update({"label": label, "hint": hint, "canPick": on_pick is not None})
        self.props.update({"rows": [], "columns": [], "cells": []})
        if on_pick:
            self.on("pick", lambda event: on_pick(event.args["row"], event.args["column"]))

    def show(self, shown: Map | None) -> None:
        self.set_visibility(shown is not None)
        if shown:
            self.props.update(
                corner=f"{shown.row_title} \\ {shown.column_title}",
                rows=list(shown.rows),
                columns=list(shown.columns),
                cells=[[asdict(cell) if cell else None for cell in row] for row in shown.cells],
                darkest=shown.darkest(),
            )
