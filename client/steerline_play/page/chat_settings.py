"""The chat's monitor, sampling and mode, which stand under the steers."""

from dataclasses import asdict
from functools import partial

from nicegui import ui

from steerline_play.page.following import redraw, show_while
from steerline_play.page.widgets import box, choices, heading, live_text, name_options, outlined, text
from steerline_play.work.chat import ReadingRange
from steerline_play.work.tab import Tab


def chat_settings(tab: Tab) -> None:
    chat = tab.chat
    redraw(lambda: tab.library.names, partial(_monitor, tab))
    with ui.expansion("Sampling").props("dense").classes("settings"):
        with box("fields"):
            for name in asdict(chat.sampling):
                number = outlined(ui.number(name, format="%.15g"))
                number.bind_value(chat.sampling, name).on_value_change(chat.refresh)
        system = outlined(ui.textarea("System prompt")).props("autogrow debounce=400")
        system.bind_value(chat, "system").on_value_change(chat.refresh)
        show_while(system, lambda: chat.is_chat)
    live_text(chat.sampling.problem, "error").props("role=alert")

    def choose(mode: str) -> None:
        chat.is_chat = mode == "chat"
        chat.refresh()

    modes = {"chat": "Chat", "text": "Continue a text"}
    choices(modes, lambda: "chat" if chat.is_chat else "text", choose, lacks={"chat": tab.model.lacks.chat})


def _monitor(tab: Tab, names: list[str]) -> None:
    chat = tab.chat
    if not names:
        return
    heading("Monitor")
    with box("line even"):
        options = {"": "nothing"} | name_options(names)
        vector = outlined(ui.select(options, label="Shade tokens by", value=chat.monitored or ""))
        vector.on_value_change(lambda event: chat.shade_by(event.value or None))
        redraw(lambda: chat.monitored, partial(_monitored_layer, tab))
    redraw(chat.reading_range, _legend)


def _monitored_layer(tab: Tab, vector: str | None) -> None:
    if vector is not None:
        layer = outlined(ui.select(tab.library.layers(vector), label="Layer", value=tab.chat.monitored_layer))
        layer.classes("narrow").on_value_change(lambda event: tab.chat.shade_at(event.value))


def _legend(readings: ReadingRange | None) -> None:
    if readings:
        with box("line legend"):
            text(f"{readings.lowest:.3g}", "note")
            box("scale")
            text(f"{readings.highest:.3g}", "note")
        text("A shade is the projection on the vector of the state that gave the token.", "note")
