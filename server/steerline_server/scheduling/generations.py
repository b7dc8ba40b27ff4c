"""The generations that the scheduler advances: each step of each is one more item in a batch.

A generation reserves room for a few tokens at a time. When there is no more, one whose reader has stalled is set aside,
or else the youngest. It keeps its tokens, its sampler and its place in the line, and when it is admitted again it
computes what the cache has lost. The oldest that is running never gives way, and fits in the pool alone, so it ends.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from steerline_server.engines.base import SteppedEngine
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.generation import Generation, Stream
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.sample import SampledToken
from steerline_server.engines.tokens import Ids
from steerline_server.scheduling.chunks import Chunk, Usage

_MOST_RUNNING = 256  # bounds the time of a step
Event = SampledToken | Exception | None  # None ends the generation


@dataclass(eq=False)
class _Running:
    stream: Stream
    tokens: Ids  # the prompt, and what has been generated
    backlog: int  # tokens that may wait for the reader
    queue: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)
    usage: Usage = field(default_factory=Usage)
    admitted: bool = False
    over: bool = False
    counted: int = 0  # tokens that have been reported as work done or saved
    sent: int = 0
    taken: int = 0

    @property
    def stalled(self) -> bool:
        return self.sent - self.taken >= self.backlog


class Generations:
    def __init__(self, engine: SteppedEngine, prefill_tokens: int, wake: Callable[[], None]) -> None:
        """`prefill_tokens` is for one step, and so is all that scoring and the running generations wait for."""
        self._engine, self._prefill_tokens, self._wake = engine, prefill_tokens, wake
        self._all: list[_Running] = []  # appended to by the event loop; only the scheduler's thread removes
        self._loop: asyncio.AbstractEventLoop

    async def generate(self, generation: Generation, usage: Usage, backlog: int) -> AsyncGenerator[SampledToken]:
        """Closing the generator frees its room."""
        self._loop = asyncio.get_running_loop()
        self._all.append(running := _Running(self._engine.stream(generation), generation.prompt, backlog))
        self._wake()
        try:
            while made := await running.queue.get():
                if isinstance(made, Exception):
                    raise made
                running.taken += 1
                if running.sent - running.taken >= backlog - 1:
                    self._wake()
                usage.computed_tokens = running.usage.computed_tokens
                yield made
        finally:
            running.over = True
            self._wake()

    def have_work(self) -> bool:
        return any(one.over or not one.stalled for one in self._all)

    def share_room(self) -> list[_Running]:
        """Gives the generations the room that there is, and returns those that can take a step."""
        self._drop_ended()
        everyone = list(self._all)
        stepping = []
        short_of_room = False
        for one in everyone:
            if one.admitted and not one.stalled:
                if self._grow(one, everyone):
                    stepping.append(one)
                else:
                    short_of_room = True
        if short_of_room:
            return stepping
        for one in everyone:
            if not one.admitted and not one.stalled:
                if not self._admit(one, everyone):
                    break  # so that a long one is not passed over
                stepping.append(one)
        return stepping

    def next_steps(self) -> dict[Chunk, _Running]:
        steps, room = {}, self._prefill_tokens
        for one in self.share_room():
            generation, ready = one.stream.generation, one.stream.ready(one.tokens)
            if ready == len(one.tokens) - 1:
                item = Item(one.tokens, CaseList([generation.case]), sample=generation.sample, stream=one.stream)
            elif room > 0:
                item = Item(
                    one.tokens[: min(ready + room, len(one.tokens) - 1)], CaseList([generation.case]), stream=one.stream
                )
                room -= len(item.tokens) - ready
            else:
                continue
            steps[Chunk(one.usage, [item], len(item.tokens) - ready, max(len(item.tokens) - one.counted, 0))] = one
            one.counted = max(one.counted, len(item.tokens))
        return steps

    def advance(self, steps: dict[Chunk, _Running]) -> None:
        """Hands out what the steps have made."""
        events: list[tuple[_Running, Event]] = []
        for chunk, one in steps.items():
            if not chunk.result.done():
                continue
            if isinstance(error := chunk.result.exception(), Exception):
                one.over = True
                events.append((one, error))
                continue
            [output], generation = chunk.result.result(), one.stream.generation
            token = output.token if output.finite_kv else SampledToken(0, (), (), finite=False)
            if token:
                one.tokens, one.sent = (*one.tokens, token.id), one.sent + 1
                events.append((one, token))
                if one.sent == generation.max_tokens or token.id in generation.stop_tokens or not token.finite:
                    one.over = True
                    events.append((one, None))
        self._drop_ended()
        if events and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_deliver, events)

    def _grow(self, one: _Running, everyone: list[_Running]) -> bool:
        """Finds room for its next step. If only older ones have any, it keeps what it has and waits."""
        while not one.stream.grow(one.tokens):
            younger = everyone[everyone.index(one) + 1 :]
            if not _set_aside_one([*_stalled(everyone), *reversed(younger)]):
                return False
        return True

    def _admit(self, one: _Running, everyone: list[_Running]) -> bool:
        """Takes no room from one that is being read, or two could set each other aside at every token."""
        while sum(other.admitted for other in everyone) >= _MOST_RUNNING or not one.stream.admit(one.tokens):
            if not _set_aside_one(_stalled(everyone)):
                return False
        one.admitted = True
        return True

    def _drop_ended(self) -> None:
        for ended in [one for one in self._all if one.over]:
            self._all.remove(ended)
            if ended.admitted:
                ended.stream.release()


def _stalled(generations: list[_Running]) -> list[_Running]:
    return [one for one in generations if one.stalled]


def _set_aside_one(candidates: list[_Running]) -> bool:
    """Takes the room of the first that has any, and says whether one did."""
    for one in candidates:
        if one.admitted:
            one.stream.release()
            one.admitted = False
            return True
    return False


def _deliver(events: list[tuple[_Running, Event]]) -> None:
    for one, event in events:
        one.queue.put_nowait(event)
