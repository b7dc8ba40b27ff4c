"""The page as a whole: its header, its four parts, and the steers beside them."""

from importlib.resources import files

from nicegui import Client, app, events, ui

from steerline_play.page.chat import chat_part
from steerline_play.page.chat_settings import chat_settings
from steerline_play.page.code import CodeDialog
from steerline_play.page.find import find_part
from steerline_play.page.following import redraw, show_while
from steerline_play.page.inspection import inspect_part
from steerline_play.page.results import results_part
from steerline_play.page.steers import steers_panel
from steerline_play.page.widgets import box, choices, icon_button, text
from steerline_play.work.tab import Part, Tab, Tabs

_PARTS: dict[Part, str] = {"chat": "Chat", "find": "Find", "inspect": "Inspect", "results": "Results"}
_DRAW_PART = {"chat": chat_part, "find": find_part, "inspect": inspect_part, "results": results_part}
_STYLE = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
_IS_DARK_NOW = "() => emit(document.body.classList.contains('body--dark'))"


def add_page(tabs: Tabs) -> None:
    @ui.page("/")
    async def page(client: Client) -> None:
        ui.add_head_html(f"<style>{_STYLE}</style>")
        await client.connected()  # only then does the browser say which tab it is
        if client.tab_id:
            open_ids = {other.tab_id for other in app.clients("/") if other.tab_id}
            _draw(tabs.load(client.tab_id, open_ids))


def _draw(tab: Tab) -> None:
    ui.dark_mode(tab.is_dark).bind_value(tab, "is_dark")
    code = CodeDialog(tab)
    _header(tab)
    with box("body"):
        with box("stack part", "main"):
            redraw(lambda: tab.part, lambda part: _DRAW_PART[part](tab, code))
        with box("stack side", "aside") as side:
            steers_panel(tab)
            with box("stack") as settings:
                chat_settings(tab)
    show_while(side, lambda: tab.part in ("chat", "inspect"))
    show_while(settings, lambda: tab.part == "chat")


def _header(tab: Tab) -> None:
    def switch_theme(event: events.GenericEventArguments) -> None:
        is_dark_now = event.args  # only the browser knows, while the theme follows the system
        tab.is_dark = not is_dark_now

    info = tab.model.info
    with box("top", "header"):
        text("Steerline", "brand")
        with box("parts", "nav"):
            choices(_PARTS, lambda: tab.part, tab.show, lacks={})
        with box("model"):
            name = text(info.model, "model-name")
            name.props["title"] = info.model  # since a long one is cut
            text(f"{info.layers} layers · {info.dtype} · {info.engine} on {info.device}", "note")
        theme = icon_button("Switch between light and dark", "contrast", lambda: None)
        theme.on("click", switch_theme, js_handler=_IS_DARK_NOW)
