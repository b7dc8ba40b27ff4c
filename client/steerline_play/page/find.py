"""The part Find."""

from collections.abc import Sequence
from functools import partial

from nicegui import events, ui

from steerline_play.page.code import CodeDialog
from steerline_play.page.findings import finding_card
from steerline_play.page.following import follow, redraw, show_while
from steerline_play.page.widgets import (
    HeatMap,
    box,
    choices,
    heading,
    job_status,
    live_text,
    main_button,
    name_options,
    outlined,
    quiet_button,
    text,
)
from steerline_play.work import uploads
from steerline_play.work.contrast import Lists
from steerline_play.work.examples import EXAMPLES
from steerline_play.work.find import Find, Way
from steerline_play.work.findings import Finding
from steerline_play.work.grid import Grid
from steerline_play.work.grid_maps import cost_map, effect_map, point_at
from steerline_play.work.tab import Tab

_WAYS: dict[Way, str] = {"trait": "From a trait", "examples": "From two lists", "file": "From a file"}
_COST = "The KL from the plain model on the same replies, in nats a token. Look for effect at little cost."
_HINT = "Point at a cell for its numbers. Click it, or press Enter, to chat under that steer."


def find_part(tab: Tab, code: CodeDialog) -> None:
    find = tab.find
    lacks: dict[Way, str] = {"trait": tab.model.lacks.trait}

    def choose(way: Way) -> None:
        find.way = way

    with box("card"):
        choices(_WAYS, lambda: find.way, choose, lacks)
        _trait_form(find)
        _file_form(find)
        _lists_form(find)
        job_status(find.job, retry=find.start)
    redraw(lambda: find.finding, partial(_verdict, tab, code))
    with box("card grid") as grid:
        _grid(tab, code)
    show_while(grid, lambda: find.found)


def _trait_form(find: Find) -> None:
    with box("stack") as form:
        with box("line"):
            trait = outlined(ui.input("The model…", placeholder="talks like a pirate")).classes("grow")
            trait.props("stack-label").bind_value(find, "trait").on("keydown.enter", find.start)
            main_button("Search", find.start)
        text(
            "The search has the model act the trait, makes steers from its replies, and tests the best on new "
            "questions. On a CPU that takes minutes. If you stop it, it goes on from its last stage.",
            "note",
        )
    show_while(form, lambda: find.way == "trait")


def _file_form(find: Find) -> None:
    async def receive(event: events.UploadEventArguments) -> None:
        find.upload = uploads.Upload(event.file.name, await event.file.read())
        uploader.reset()
        find.start()

    with box("stack") as form:
        uploader = ui.upload(on_upload=receive, auto_upload=True, max_file_size=uploads.MOST_BYTES)
        uploader.on_rejected(lambda: find.refuse(uploads.TOO_LARGE)).classes("unseen")
        with box("line wrap"):
            choose = main_button("Choose a file", lambda: None)
            choose.on("click", js_handler=f"() => runMethod({uploader.id}, 'pickFiles', [])")
            live_text(lambda: find.upload.name if find.upload else "", "file-name")
            ui.space()
            outlined(ui.input("Only at layers")).bind_value(find, "upload_layers")
        text(
            f"Safetensors, GGUF, NumPy, torch or .svec, up to {uploads.MOST_MEGABYTES} MiB. A single row needs its "
            "layers. With the two lists, which you may leave empty, the grid shows which way the vector pushes.",
            "note",
        )
        _list_fields(find.upload_lists)
        again = quiet_button("Read the file again", find.start, icon="refresh")
    show_while(form, lambda: find.way == "file")
    show_while(again, lambda: find.upload)


def _lists_form(find: Find) -> None:
    with box("stack") as form:
        _list_fields(find.lists)
        with box("line wrap"):
            outlined(ui.input("Name")).bind_value(find, "name")
            main_button("Make the vector", find.start)
            ui.space()
            text("Fill in:", "note")
            for example in EXAMPLES:
                quiet_button(example.name, partial(find.fill_in, example))
    show_while(form, lambda: find.way == "examples")


def _list_fields(lists: Lists) -> None:
    with box("sides lists"):
        outlined(ui.textarea("Wanted replies, one to a line")).bind_value(lists, "wanted")
        outlined(ui.textarea("Unwanted replies")).bind_value(lists, "unwanted")


def _verdict(tab: Tab, code: CodeDialog, finding: Finding | None) -> None:
    recipe = tab.find.recipe

    def code_button() -> None:
        if recipe:
            code.button(lambda: [recipe])

    if finding:
        finding_card(tab, finding, code_button, is_folded=True)


def _grid(tab: Tab, code: CodeDialog) -> None:
    find = tab.find

    def take(row: int, column: int) -> None:
        if grid := find.grid:
            tab.take_to_chat([grid.steer(point_at(grid, row, column))], grid.vectors)

    def title() -> str:
        return f"Every layer and dose: {find.grid.name if find.grid else find.grid_vector}"

    def measure_again() -> None:
        find.measure(find.grid_vector)

    with box("line wrap"):
        live_text(title, "heading-2").props("role=heading aria-level=2")
        ui.space()
        redraw(lambda: find.found, partial(_vector_choice, find))
        doses = outlined(ui.input("Doses, as shares of the state's norm")).classes("wide").bind_value(find, "doses")
        doses.on("keydown.enter", measure_again)
        quiet_button("Measure", measure_again, icon="refresh")
        button = code.button(lambda: [find.grid.recipe()] if find.grid else [])
        follow(lambda: find.grid is not None, button.set_enabled)
    live_text(lambda: find.grid_subject, "note")
    job_status(find.grid_job)

    with box("stack") as maps:
        with box("line map-title"):
            heading("Effect", level=3)
            live_text(lambda: find.grid.yardstick.meaning if find.grid else "", "note")
        effects = HeatMap("Effect by dose and layer", _HINT, take).classes("tight")
        with box("line map-title"):
            heading("Cost", level=3)
            text(tab.model.lacks.cost or _COST, "note")
        costs = HeatMap("Cost by dose and layer", _HINT, take).classes("tight cost")
    show_while(maps, lambda: find.grid)

    def show(grid: Grid | None) -> None:
        effects.show(effect_map(grid) if grid else None)
        costs.show(cost_map(grid) if grid and not tab.model.lacks.cost else None)

    follow(lambda: find.grid, show)


def _vector_choice(find: Find, names: Sequence[str]) -> None:
    if len(names) > 1:
        select = outlined(ui.select(name_options(names), label="Vector", value=find.grid_vector)).classes("wide")
        select.on_value_change(lambda event: find.measure(event.value))
