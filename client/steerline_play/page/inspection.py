"""The part Inspect."""

from nicegui import ui

from steerline_play.page.code import CodeDialog
from steerline_play.page.following import follow, show_while
from steerline_play.page.widgets import HeatMap, box, choices, job_status, live_text, main_button, outlined, text
from steerline_play.work.insides import View
from steerline_play.work.inspection import Inspection
from steerline_play.work.tab import Tab

_VIEWS: dict[View, str] = {"lens": "Lens", "attention": "Attention", "patching": "Patching"}


def inspect_part(tab: Tab, code: CodeDialog) -> None:
    inspection = tab.inspection

    def choose(view: View) -> None:
        inspection.view = view
        inspection.submit()

    with box("card"):
        choices(_VIEWS, lambda: inspection.view, choose, inspection.lacks)
        _text_field(inspection, "Prompt", "prompt")
        _patching_fields(inspection)
        with box("line wrap"):
            run = main_button("Run", inspection.submit)
            follow(lambda: not inspection.obstacle, run.set_enabled)
            _head_fields(tab)
            steered = ui.switch("Under the steers").props("dense").bind_value(inspection, "is_steered")
            steered.on_value_change(inspection.refresh)
            as_chat = ui.switch("As a chat").props("dense").bind_value(inspection, "is_chat")
            as_chat.on_value_change(inspection.refresh).set_enabled(not tab.model.lacks.chat)
        if tab.model.lacks.chat:
            text(tab.model.lacks.chat, "note")
        job_status(inspection.job, retry=inspection.submit)
        live_text(lambda: "" if inspection.lacks[inspection.view] else inspection.obstacle, "error")

    with box("card inside") as card:
        with box("line spread"):
            live_text(lambda: inspection.picture.meaning if inspection.picture else "")
            code.button(lambda: [inspection.picture.recipe] if inspection.picture else [])
        live_text(inspection.describe_steers, "note")
        heat_map = HeatMap("Inside the model", "Point at a cell for its numbers.")
        heat_map.props["startsAtTheEnd"] = True  # where a chat has the user's words, and a steer acts
        follow(lambda: inspection.picture, lambda picture: heat_map.show(picture.map if picture else None))
    show_while(card, lambda: inspection.picture)


def _text_field(inspection: Inspection, label: str, name: str) -> ui.input:
    field = outlined(ui.input(label)).bind_value(inspection.texts, name)
    return field.on("keydown.enter", inspection.submit)


def _patching_fields(inspection: Inspection) -> None:
    with box("stack") as fields:
        _text_field(inspection, "Second prompt, whose states are patched in", "source")
        with box("line even"):
            for label, name in (("The prompt's answer", "prompt_answer"), ("The second's answer", "source_answer")):
                _text_field(inspection, label, name).props('stack-label placeholder="its likeliest next token"')
    show_while(fields, lambda: inspection.view == "patching")


def _head_fields(tab: Tab) -> None:
    inspection = tab.inspection
    if inspection.lacks["attention"]:
        return
    with box("line") as fields:
        heads = list(range(tab.model.info.heads))
        for label, name, options in (("Layer", "layer", inspection.layers), ("Head", "head", heads)):
            select = outlined(ui.select(options, label=label, value=options[0])).classes("narrow")
            select.bind_value(inspection, name).on_value_change(inspection.refresh)
    show_while(fields, lambda: inspection.view == "attention")
