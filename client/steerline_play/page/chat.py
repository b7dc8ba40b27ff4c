"""The part Chat."""

from functools import partial

from nicegui import ui

import steerline as sl
from steerline_play.page.code import CodeDialog
from steerline_play.page.following import follow, redraw, show_while
from steerline_play.page.widgets import (
    box,
    heading,
    icon_button,
    job_status,
    live_text,
    main_button,
    outlined,
    quiet_button,
    text,
)
from steerline_play.work.chat import Chat, ReadingRange
from steerline_play.work.examples import EXAMPLES
from steerline_play.work.side import Reply, Side
from steerline_play.work.tab import Tab

# Enter sends the message. With Shift it breaks the line, and an input method's Enter is its own.
# The browser empties the field itself, or keys that are pressed before the server answers would be lost.
_ON_ENTER = """(event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    emit(event.target.value);
    event.target.value = "";
    event.target.dispatchEvent(new Event("input"));
}"""

_SCROLL_TO_LAST_TURN = "document.querySelector('.turn:last-child')?.scrollIntoView({block: 'center'})"


class Tokens(ui.element, component="tokens.js"):
    def show(self, reply: Reply | None, readings: ReadingRange | None) -> None:
        shown = []
        for token in reply.tokens if reply else ():
            share = None
            detail = None
            if readings and token.readings:
                share = readings.share(token.readings[0])
                detail = f"reading {token.readings[0]:.4f}"
            shown.append({"text": sl.visible(token.text), "share": share, "detail": detail})
        self.props["tokens"] = shown
        self.props["aria-busy"] = "false" if reply and reply.finish_reason else "true"


def chat_part(tab: Tab, code: CodeDialog) -> None:
    chat = tab.chat
    _welcome(tab)
    job_status(tab.intake)
    with box("conversation") as conversation:
        with box("sides titles"):
            for side in chat.sides:
                heading(side.title).classes(side.title.lower())
        redraw(lambda: (chat.questions, chat.is_chat), lambda _: _turns(chat, code))
    show_while(conversation, lambda: chat.questions)
    with box("foot"):
        with box("sides"):
            for side in chat.sides:
                with box("stack"):
                    job_status(side.job, retry=chat.try_again)
        _composer(chat)


def _welcome(tab: Tab) -> None:
    with box("card welcome") as welcome:
        heading("Steer the model, and watch its words change", level=1)
        text("Pick an example. The model answers twice, once as it is and once steered. Then move the dose.", "lead")
        with box("line wrap"):
            for example in EXAMPLES:
                main_button(example.title, partial(tab.try_example, example))
    show_while(welcome, lambda: not tab.chat.questions)


def _turns(chat: Chat, code: CodeDialog) -> None:
    for turn, question in enumerate(chat.questions):
        with box("turn"):
            with box("line asked"):
                text(question, "question").props("dir=auto")
                button = code.button(partial(chat.recipes, turn))
                follow(partial(_has_replies, chat, turn), button.set_enabled)
                icon_button("Remove this turn and those after it", "undo", partial(chat.keep_turns, turn))
            with box("sides"):
                for side in chat.sides:
                    _reply(chat, side, turn)
    if len(chat.questions) > 1:
        ui.run_javascript(_SCROLL_TO_LAST_TURN)


def _has_replies(chat: Chat, turn: int) -> bool:
    return any(side.reply(turn) for side in chat.sides)


def _reply(chat: Chat, side: Side, turn: int) -> None:
    def ending() -> str:
        reply = side.reply(turn)
        if reply is None:
            return chat.why_silent(side)
        if reply.finish_reason == "length":
            return f"Cut at {len(reply.tokens)} tokens."
        return "The reply is empty." if reply.finish_reason and not reply.text else ""

    with box(f"reply {side.title.lower()}").props(f'role=group aria-label="{side.title} reply"'):
        tokens = Tokens()
        follow(lambda: (side.reply(turn), chat.reading_range()), lambda shown: tokens.show(*shown))
        live_text(ending, "note")


def _composer(chat: Chat) -> None:
    def send() -> None:
        chat.ask(chat.draft)
        draft.set_value("")

    with box("line composer"):
        draft = outlined(ui.textarea()).props("autogrow").bind_value(chat, "draft")
        draft.on("keydown", lambda event: chat.ask(event.args), js_handler=_ON_ENTER)
        main_button("Send", send)
        clear = quiet_button("Clear", partial(chat.keep_turns, 0))
    show_while(clear, lambda: chat.questions)

    def name_the_draft(is_chat: bool) -> None:
        name = "Message" if is_chat else "A text to continue"
        draft.props.update({"placeholder": name, "aria-label": name})

    follow(lambda: chat.is_chat, name_the_draft)
