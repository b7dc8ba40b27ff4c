"""One side of the chat: what it is asked, and its replies as they are generated."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import cached_property

import steerline as sl
from steerline_play.work.jobs import Job, Run
from steerline_play.work.model import Model
from steerline_play.work.recipes import Call, Recipe, row_of
from steerline_play.work.steering import Applied

_SETTLING_SECONDS = 0.15  # a slider that is being dragged changes again sooner than this
_PRINTING = "tokens = list(result)\nprint(''.join(token.text for token in tokens))"
_PRINTING_READINGS = "\nprint([token.readings[0] for token in tokens])"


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
            total = turns if turns > 1 else None  # a lone turn has no share to show
            run.report("Generating", turn, total)
            call = script.call_after(self.replies)
            self.replies.append(Reply(call))
            async with aclosing(client.generate(*call.arguments, **call.keywords)) as tokens:
                async for token in tokens:
                    self.replies[turn] = Reply(call, (*self.replies[turn].tokens, token))


def _shared_start(one: Sequence[str], other: Sequence[str]) -> int:
    """Counts the questions with which both begin."""
    shared = 0
    for first, second in zip(one, other, strict=False):
        if first != second:
            break
        shared += 1
    return shared
