"""The part Results."""

from functools import partial

from steerline_play.page.code import CodeDialog
from steerline_play.page.findings import finding_card
from steerline_play.page.following import follow, redraw
from steerline_play.page.widgets import box, heading, icon_button, job_status, live_text, quiet_button, text
from steerline_play.work.findings import Finding
from steerline_play.work.folder import Listing, Stored
from steerline_play.work.results import StoredResults
from steerline_play.work.snippets import snippets_to_open
from steerline_play.work.tab import Tab

_KINDS = {"results": "results", "tuned": "tuned steer", "circuit": "circuit", "study": "study"}


def results_part(tab: Tab, code: CodeDialog) -> None:
    results = tab.results

    def draw(finding: Finding | None) -> None:
        if finding and results.opened:
            snippets = partial(snippets_to_open, results.opened, results.contrast)
            finding_card(tab, finding, partial(code.button_for, snippets))

    with box("with-list"):
        with box("stack"):
            with box("line spread"):
                heading(f"In {tab.folder.root.name or '/'}")
                icon_button("Look again", "refresh", results.look)
            job_status(results.listing_job)
            redraw(lambda: results.listing, partial(_entries, results))
        with box("stack"):
            live_text(lambda: "" if results.opened else "Open a result to see its summary and its picture.", "note")
            job_status(results.job)
            redraw(lambda: results.finding, draw)


def _entries(results: StoredResults, listing: Listing | None) -> None:
    if listing is None:
        return
    if not listing.entries:
        text("Nothing here yet. Whatever a command writes with --out in this folder will be listed.", "note")
    with box("entries"):
        for entry in listing.entries:
            _entry(results, entry)
    if not listing.is_whole:
        text("The folder holds more than can be listed. Start the page in one of its subfolders.", "note")


def _entry(results: StoredResults, entry: Stored) -> None:
    with quiet_button("", partial(results.open, entry.path)).classes("entry").props(remove="no-wrap") as button:
        text(entry.path, "path")
        text(_KINDS[entry.kind], "note")

    def show(is_open: bool) -> None:
        button.props["aria-pressed"] = "true" if is_open else "false"

    follow(lambda: results.opened == entry.path, show)
