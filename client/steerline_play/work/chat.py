"""A conversation with the plain and the steered model. Each side has its own history, and both have one seed."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import steerline as sl
from steerline_play.work.model import Model
from steerline_play.work.recipes import Recipe
from steerline_play.work.side import Script, Side
from steerline_play.work.steering import Applied, Steering


@dataclass
class SamplingForm:
    """As the fields on the screen hold them. An empty one is None."""

    seed: float | None = 0
    max_tokens: float | None = 60
    temperature: float | None = 0.7
    top_p: float | None = 0.9
    repetition_penalty: float | None = 1.1  # without it, small models soon loop

    def keywords(self) -> dict[str, Any]:
        keywords = {}
        for name, value in asdict(self).items():
            if value is None:
                raise sl.SteerlineError(f"{name} is empty; give a number")
            keywords[name] = int(value) if float(value).is_integer() else value
        return keywords

    def problem(self) -> str:
        """Returns what is wrong with the fields, or ""."""
        try:
            sl.Sampling(**self.keywords())
        except sl.SteerlineError as error:
            return str(error)
        return ""


class ReadingRange(NamedTuple):
    lowest: float
    highest: float

    def share(self, reading: float) -> float:
        width = self.highest - self.lowest
        return (reading - self.lowest) / width if width else 0.0


class Chat:
    def __init__(self, model: Model, steering: Steering) -> None:
        self._steering = steering
        self.questions: tuple[str, ...] = ()
        self.draft = ""
        self.is_chat = not model.lacks.chat
        self.system = ""
        self.sampling = SamplingForm()
        self.monitored: str | None = None  # the vector by whose projection the tokens are shaded
        self.monitored_layer: int | None = None
        self.plain = Side("Plain", model)
        self.steered = Side("Steered", model)

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.plain, self.steered

    def ask(self, text: str) -> None:
        if text.strip():
            self.questions = (*self.questions, text)
            self.refresh()

    def keep_turns(self, turns: int) -> None:
        self.questions = self.questions[:turns]
        self.refresh()

    def shade_by(self, vector: str | None) -> None:
        """Monitors the vector at the last layer at which it steers, or else at its middle one."""
        self.monitored = vector
        self.monitored_layer = None if vector is None else self._layer_to_monitor(vector)
        self.refresh()

    def shade_at(self, layer: int) -> None:
        self.monitored_layer = layer
        self.refresh()

    def why_silent(self, side: Side) -> str:
        """Returns why a side has no replies, or ""."""
        if self.sampling.problem():
            return "The sampling needs mending."
        if side is self.steered and self._steering.has_problem:
            return "A steer needs mending."
        if side is self.steered and not self._steering.applied().steers:
            return "No steer is on."
        return ""

    def refresh(self) -> None:
        """Brings both sides into line with the questions, the settings and the steers."""
        for side in self.sides:
            if self.why_silent(side):
                side.run(Script())
            elif side is self.steered:
                side.run(self._script_under(self._steering.applied()))
            else:
                side.run(self._script_under(Applied()))

    def try_again(self) -> None:
        for side in self.sides:
            if side.job.status.state in ("stopped", "failed"):
                side.job.start_again()

    def reading_range(self) -> ReadingRange | None:
        """Returns the extremes of the monitor's readings on both sides, so that one shade means one reading."""
        replies = [*self.plain.replies, *self.steered.replies]
        readings = [reading for reply in replies for reading in reply.extreme_readings]
        return ReadingRange(min(readings), max(readings)) if readings else None

    def recipes(self, turn: int) -> list[Recipe]:
        return [reply.recipe(side.title) for side in self.sides if (reply := side.reply(turn))]

    def _script_under(self, applied: Applied) -> Script:
        """Returns the script with these steers, and with their vectors and the monitor's."""
        names = [name for vectors in applied.vectors for name in vectors]
        if self.monitored:
            names.append(self.monitored)
        return Script(
            questions=self.questions,
            is_chat=self.is_chat,
            system=self.system,
            sampling=self.sampling.keywords(),
            applied=Applied(applied.steers, self._steering.library.sets(names)),
            monitor=self._monitor(),
        )

    def _monitor(self) -> sl.Monitor | None:
        if self.monitored is None or self.monitored_layer is None:
            return None
        return sl.Monitor(self.monitored, self.monitored_layer, site=self._steering.library.site(self.monitored))

    def _layer_to_monitor(self, vector: str) -> int:
        library = self._steering.library
        forms = [form for form in self._steering.forms if form.vector == vector]
        steered_layers = {layer for form in forms for layer in form.listed_layers()}
        readable_layers = steered_layers.intersection(library.layers(vector))
        return max(readable_layers, default=library.middle_layer(vector))
