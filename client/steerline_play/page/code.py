"""The dialog that gives what is on the screen as Python or as a command."""

from collections.abc import Callable, Sequence
from functools import partial

from nicegui import ui

import steerline as sl
from steerline_play.page.widgets import box, choices, heading, icon_button, main_button, quiet_button, sentence, text
from steerline_play.work.recipes import Recipe
from steerline_play.work.snippets import Snippets, snippets_of
from steerline_play.work.tab import Tab

# It runs in the browser, since some allow the clipboard only during a click. Selecting the text is the way to copy
# that also works on another machine's page, which is no secure context.
_COPY = """(event) => {
    getSelection().selectAllChildren(event.target.closest(".code-dialog").querySelector(".code"));
    if (document.execCommand("copy")) emit();
}"""


class CodeDialog:
    def __init__(self, tab: Tab) -> None:
        self._tab = tab
        self._snippets = Snippets("", "")
        self._language = "python"
        with ui.dialog() as self._dialog, box("code-dialog card"):
            with box("line spread"):
                heading("The same, as code")
                icon_button("Close", "close", self._dialog.close)
            choices({"python": "Python", "command": "Command"}, lambda: self._language, self._show, lacks={})
            self._code = text("", "code").props("tabindex=0")
            with box("line spread"):
                self._note = text("", "note").props("role=status")
                copy = main_button("Copy", lambda: None)
                copy.on("click", lambda: self._note.set_text("Copied."), js_handler=_COPY)

    def button(self, recipes: Callable[[], Sequence[Recipe]]) -> ui.button:
        return self.button_for(lambda: snippets_of(recipes(), self._tab.model.location, self._tab.folder))

    def button_for(self, snippets: Callable[[], Snippets]) -> ui.button:
        return quiet_button("Code", partial(self._open, snippets), icon="code")

    def _open(self, snippets: Callable[[], Snippets]) -> None:
        try:
            self._snippets = snippets()
        except (sl.SteerlineError, OSError) as error:
            message = f"# The code needs its vectors in a file, which cannot be saved: {sentence(str(error))!r}"
            self._snippets = Snippets(message, message)
        self._show(self._language)
        self._dialog.open()

    def _show(self, language: str) -> None:
        self._language = language
        self._code.set_text(self._snippets.python if language == "python" else self._snippets.command)
        self._note.set_text("Run it in the folder that the page was started in.")
