"""The panel of steers, which stands beside the chat and the inspection."""

from functools import partial

from nicegui import events, ui

import steerline as sl
from steerline_play.page.following import follow, redraw, show_while
from steerline_play.page.widgets import (
    box,
    heading,
    icon_button,
    live_text,
    name_options,
    outlined,
    quiet_button,
    sentence,
    text,
)
from steerline_play.work.folder import own_path
from steerline_play.work.steer_form import OPS, OPS_WITHOUT_SCALE, SCALES, SteerForm
from steerline_play.work.tab import Tab

_SLIDER_STEPS = 100  # on either side of 0


def steers_panel(tab: Tab) -> None:
    heading("Steers")
    redraw(lambda: list(tab.steering.forms), partial(_cards, tab))
    redraw(lambda: tab.library.names, partial(_adder, tab))


def _adder(tab: Tab, names: list[str]) -> None:
    def add(event: events.ValueChangeEventArguments[str | None]) -> None:
        if event.value is not None:
            tab.steering.add(event.value)
            tab.refresh()
            select.set_value(None)

    if names:
        select = outlined(ui.select(name_options(names), label="Add a steer", on_change=add))


def _cards(tab: Tab, forms: list[SteerForm]) -> None:
    if not forms:
        text("A steer adds a vector to the model's states as it writes. Try an example, or make your own.", "note")
        quiet_button("Find a steer", partial(tab.show, "find"), icon="search")
    for form in forms:
        _card(tab, form)


def _card(tab: Tab, form: SteerForm) -> None:
    with box("card steer"):
        _title(tab, form)
        with box("stack") as controls:
            _dose(tab, form)
            _layers(tab, form)
            _action(tab, form)
            live_text(lambda: sentence(tab.steering.problem(form)), "error").props("role=alert")
    show_while(controls, lambda: form.is_on)


def _title(tab: Tab, form: SteerForm) -> None:
    def download() -> None:
        name = own_path(form.vector, identity=repr(form)).name
        ui.download.content(tab.steering.archive(form), f"{name}.zip", "application/zip")

    def remove() -> None:
        tab.steering.remove(form)
        tab.refresh()

    with box("line"):
        ui.switch(sl.visible(form.vector), on_change=tab.refresh).bind_value(form, "is_on").props("dense")
        ui.space()
        saving = icon_button("Download this steer", "download", download)
        follow(lambda: not tab.steering.problem(form), saving.set_enabled)
        icon_button("Remove this steer", "close", remove)


def _dose(tab: Tab, form: SteerForm) -> None:
    """The number is the dose. The slider only follows and sets it, so that it never rounds or clips a typed one."""

    def slide(event: events.GenericEventArguments) -> None:
        share = event.args / _SLIDER_STEPS
        number.set_value(float(f"{share * form.widest_dose:.3g}"))

    def place() -> int:
        share = (form.alpha or 0) / form.widest_dose
        return round(max(-1, min(share, 1)) * _SLIDER_STEPS)

    with box("control") as control:
        number = outlined(ui.number("Dose", step=0.01)).bind_value(form, "alpha").on_value_change(tab.refresh)
        slider = ui.slider(min=-_SLIDER_STEPS, max=_SLIDER_STEPS).props('aria-label="Dose slider"')
        slider.props("selection-color=transparent").on("update:model-value", slide, throttle=0.05)
        follow(place, slider.set_value)
    show_while(control, lambda: form.op != "zero")


def _layers(tab: Tab, form: SteerForm) -> None:
    """As with the dose, the text decides, and it can hold any list."""
    available = tab.library.layers(form.vector)

    def slide(event: events.GenericEventArguments) -> None:
        lowest, highest = event.args["min"], event.args["max"]
        typed.set_value(str(lowest) if lowest == highest else f"{lowest}-{highest}")

    def show(layers: tuple[int, ...]) -> None:
        if layers:
            slider.set_value({"min": min(layers), "max": max(layers)})

    with box("control"):
        typed = outlined(ui.input("Layers")).bind_value(form, "layers").on_value_change(tab.refresh)
        slider = ui.range(min=available[0], max=available[-1]).props('drag-range aria-label="Layers slider"')
        slider.on("update:model-value", slide, throttle=0.05)
        follow(form.listed_layers, show)
    slider.set_visibility(len(available) > 1)


def _action(tab: Tab, form: SteerForm) -> None:
    def choose_op(event: events.ValueChangeEventArguments[str]) -> None:
        form.choose_op(event.value)
        tab.refresh()

    def choose_scale(event: events.ValueChangeEventArguments[str]) -> None:
        if event.value != form.scale:  # or else the control only follows the form
            form.choose_scale(event.value)
            tab.refresh()

    with box("line even"):
        outlined(ui.select(list(OPS), label="Op", value=form.op, on_change=choose_op))
        scale = outlined(ui.select(list(SCALES), label="Scale", value=form.scale, on_change=choose_scale))
    follow(lambda: form.scale, scale.set_value)
    show_while(scale, lambda: form.op not in OPS_WITHOUT_SCALE)
    outlined(ui.input("Positions")).bind_value(form, "positions").on_value_change(tab.refresh)
    live_text(lambda: form.meaning, "note")
    if form.other_fields:
        live_text(lambda: ", ".join(f"{name}: {value}" for name, value in form.other_fields.items()), "note")
