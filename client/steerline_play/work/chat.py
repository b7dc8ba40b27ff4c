"""A conversation with the plain and the steered model. Each side has its own history, and both have one seed."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import steerline as sl
from steerline_play.work.jobs import Job, Run
from steerline_play.work.model import Model
from steerline_play.work.recipes import Call, Recipe, row_of
from steerline_play.work.steering import Applied, Steering

_SETTLING_SECONDS = 0.15  # a slider that is being dragged changes again sooner than this
_PRINTING = "tokens = list(result)\nprint(''.join(token.text for token in tokens))"
_PRINTING_READINGS = "\nprint([token.readings[0] for token in tokens])"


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


@dataclass(frozen=True)
class Script:
    """All that decides one side's replies."""

    questions: tuple[str, ...] = ()
    is_chat: bool = True  # or else each question is a text to continue, by itself
    system: str = ""
    sampling: Mapping[str, float] = field(default_factory=dict)
    applied: Applied = field(default_factory=Applied)
    monitor: sl.Monitor | None = None

    def call_after(self, earlier: Sequence["Reply"]) -> Call:
        """Returns the call for the turn that follows these replies."""
        keywords: dict[str, object] = {**self.applied.keywords(), **self.sampling}
        if self.monitor:
            keywords["monitors"] = [self.monitor]
        return Call("generate", [self._prompt_after(earlier)], keywords)

    def _prompt_after(self, earlier: Sequence["Reply"]) -> sl.Prompt:
        question = self.questions[len(earlier)]
        if not self.is_chat:
            return sl.Prompt(question)
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for earlier_question, reply in zip(self.questions, earlier, strict=False):
            messages.append({"role": "user", "content": earlier_question})
            messages.append({"role": "assistant", "content": reply.text})
        messages.append({"role": "user", "content": question})
        return sl.Prompt(messages=messages)


@dataclass(frozen=True)
class Reply:
    call: Call
    tokens: tuple[sl.Token, ...] = ()

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def finish_reason(self) -> str | None:
        return self.tokens[-1].finish_reason if self.tokens else None

    @cached_property
    def extreme_readings(self) -> list[float]:
        """The lowest and the highest of the monitor's readings, or none."""
        readings = [reading for token in self.tokens for reading in token.readings]
        return [min(readings), max(readings)] if readings else []

    def recipe(self, title: str) -> Recipe:
        [prompt] = self.call.arguments
        assert isinstance(prompt, sl.Prompt)
        recipe = Recipe(title, self.call, _PRINTING, command=["generate", "-"], rows=[row_of(prompt)])
        if "monitors" in self.call.keywords:  # whose readings the command gives only in a table
            return replace(recipe, printing=_PRINTING + _PRINTING_READINGS, needs_out="folder", show=["--rows"])
        return recipe


class Side:
    """One model's replies, which always belong to its current script."""

    def __init__(self, title: str, model: Model) -> None:
        self.title = title
        self.replies: list[Reply] = []
        self.job = Job()
        self._model = model
        self._script = Script()

    def reply(self, turn: int) -> Reply | None:
        return self.replies[turn] if turn < len(self.replies) else None

    def run(self, script: Script) -> None:
        """Generates the replies that the script changes or adds."""
        if script == self._script:
            return
        before = self._script
        self._script = script
        has_same_settings = replace(before, questions=script.questions) == script
        if has_same_settings:
            self._keep_first(_shared_start(before.questions, script.questions))
        else:
            self.replies = []
        if len(self.replies) < len(script.questions):
            self.job.start(self._answer)
        else:
            self.job.clear()

    def _keep_first(self, turns: int) -> None:
        self.replies = [reply for reply in self.replies[:turns] if reply.finish_reason]

    async def _answer(self, run: Run) -> None:
        script = self._script
        turns = len(script.questions)
        self._keep_first(turns)  # after a stop, the last may be unfinished
        await asyncio.sleep(_SETTLING_SECONDS)
        client = await self._model.client()
        for turn in range(len(self.replies), turns):
            run.report("Generating", turn, turns if turns > 1 else None)
            call = script.call_after(self.replies)
            self.replies.append(Reply(call))
            async with aclosing(client.generate(*call.arguments, **call.keywords)) as tokens:
                async for token in tokens:
                    self.replies[turn] = Reply(call, (*self.replies[turn].tokens, token))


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
        return max(steered_layers.intersection(library.layers(vector)), default=library.middle_layer(vector))


def _shared_start(one: Sequence[str], other: Sequence[str]) -> int:
    """Counts the questions with which both begin."""
    shared = 0
    for first, second in zip(one, other, strict=False):
        if first != second:
            break
        shared += 1
    return shared
