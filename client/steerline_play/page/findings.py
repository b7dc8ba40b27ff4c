"""Drawing a finding: its verdict, its tables and its pictures."""

import base64
from collections.abc import Callable
from functools import partial

import polars as pl
from nicegui import ui

import steerline as sl
from steerline_play.page.widgets import box, heading, main_button, text
from steerline_play.work.findings import Finding, cell_text
from steerline_play.work.tab import Tab


def finding_card(tab: Tab, finding: Finding, code_button: Callable[[], object], *, is_folded: bool = False) -> None:
    """With `is_folded`, all that follows the first note is a click away."""
    with box("card finding"):
        with box("line spread"):
            heading(finding.title)
            code_button()
        for note in finding.notes[:1]:
            text(note)
        if finding.tuned:
            _take_button(tab, finding.tuned)
        if is_folded and (finding.tables or finding.pictures):
            with ui.expansion("The evidence").props("dense").classes("settings"):
                _evidence(finding)
        else:
            _evidence(finding)


def _take_button(tab: Tab, tuned: sl.Tuned) -> None:
    vectors = tuned.vectors
    assert vectors is not None
    with box("line"):
        button = main_button("Chat with this steer", partial(tab.take_to_chat, list(tuned.steers), vectors))
        if not tab.model.is_made_for_it(vectors):
            button.disable()
            text(f"It was made on {tuned.model}, and would mean nothing in this model.", "note")


def _evidence(finding: Finding) -> None:
    if remarks := finding.notes[1:]:
        with box("remarks"):
            for remark in remarks:
                text(remark)
    for caption, png in finding.pictures.items():
        if len(finding.pictures) > 1:
            heading(caption, level=3)
        picture = box("picture", "img")
        picture.props.update(src=f"data:image/png;base64,{base64.b64encode(png).decode()}", alt=sl.visible(caption))
    for caption, table in finding.tables.items():
        heading(caption, level=3)
        _table(table)


def _table(table: pl.DataFrame) -> None:
    alignments = ["number" if dtype.is_numeric() else "words" for dtype in table.dtypes]
    with box("table-scroll").props("tabindex=0"), box("table", "table"):
        with ui.element("tr"):
            for name, alignment in zip(table.columns, alignments, strict=True):
                with box(alignment, "th"):
                    text(name)
        for row in table.iter_rows():
            with ui.element("tr"):
                for value, alignment in zip(row, alignments, strict=True):
                    with box(alignment, "td"):
                        text(cell_text(value))
