"""The generations that the scheduler advances: each step of each is one more item in a batch.

A generation reserves room for a few tokens at a time. When there is no more, one whose reader has stalled is set aside,
or else the youngest. It keeps its tokens, its sampler and its place in the line, and when it is admitted again it
computes what the cache has lost. The oldest that is running never gives way, and fits in the pool alone, so it ends.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from steerline_server.engines.base import SteppedEngine
from steerline_server.engines.generation import Generation, SampledToken, Stream
from steerline_server.engines.items import Item
from steerline_server.engines.tokens import Ids
from steerline_server.scheduling.chunks import Chunk, Usage

_MOST_RUNNING = 256  # bounds the time of a step
_NOT_FINITE = SampledToken(0, readings=(), acted=(), finite=False)  # tells the reader that a prefill held a NaN
Event = SampledToken | Exception | None  # None ends the generation


@dataclass(eq=False)
class _Running:
    """A generation that has been asked for and not yet dropped, whether or not it has room at present."""

    stream: Stream
    tokens: Ids  # the prompt, and what has been generated
    backlog: int  # tokens that may wait for the reader
    queue: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)
    usage: Usage = field(default_factory=Usage)
    admitted: bool = False
    over: bool = False
    counted: int = 0  # tokens that have been reported as work done or saved
    sent: int = 0  # tokens that have been put in the queue
    taken: int = 0  # tokens that the reader has taken from it

    @property
    def stalled(self) -> bool:
        return self.sent - self.taken >= self.backlog


class _Message(NamedTuple):
    running: _Running
    event: Event


class Generations:
    def __init__(self, engine: SteppedEngine, prefill_tokens: int, wake: Callable[[], None]) -> None:
        """One step prefills at most `prefill_tokens`, so scoring and the running generations never wait for more."""
        self._engine = engine
        self._prefill_tokens = prefill_tokens
        self._wake = wake
        self._all: list[_Running] = []  # the oldest first. The event loop appends; only the scheduler's thread removes.
        self._loop: asyncio.AbstractEventLoop

    async def generate(self, generation: Generation, usage: Usage, backlog: int) -> AsyncGenerator[SampledToken]:
        """Yields the generation's tokens. Closing the generator frees its room."""
        self._loop = asyncio.get_running_loop()
        running = _Running(self._engine.stream(generation), generation.prompt, backlog)
        self._all.append(running)
        self._wake()
        try:
            while event := await running.queue.get():
                if isinstance(event, Exception):
                    raise event
                running.taken += 1
                if running.sent - running.taken >= backlog - 1:  # it had stalled, and may now go on
                    self._wake()
                usage.computed_tokens = running.usage.computed_tokens
                yield event
        finally:
            running.over = True
            self._wake()

    def have_work(self) -> bool:
        return any(running.over or not running.stalled for running in self._all)

    def share_room(self) -> list[_Running]:
        """Gives the generations the room that there is, and returns those that can take a step."""
        self._drop_ended()
        generations = list(self._all)
        stepping = []
        short_of_room = False
        for running in generations:
            if running.admitted and not running.stalled:
                if self._grow(running, generations):
                    stepping.append(running)
                else:
                    short_of_room = True
        if short_of_room:
            return stepping
        for running in generations:
            if not running.admitted and not running.stalled:
                if not self._admit(running, generations):
                    break  # so that a long one is not passed over
                stepping.append(running)
        return stepping

    def next_steps(self) -> dict[Chunk, _Running]:
        """Makes a chunk of one item for each generation that can take a step."""
        steps = {}
        prefill_room = self._prefill_tokens
        for running in self.share_room():
            ready = running.stream.ready(running.tokens)
            unready = len(running.tokens) - 1 - ready
            if unready == 0:
                item = Item.decode_step(running.stream, running.tokens)
            elif prefill_room > 0:
                prefilled = min(unready, prefill_room)
                prefill_room -= prefilled
                item = Item.prefill_step(running.stream, running.tokens[: ready + prefilled])
            else:
                continue
            uncounted = max(len(item.tokens) - running.counted, 0)  # none, if it was set aside and computes them again
            running.counted += uncounted
            chunk = Chunk(running.usage, [item], work=len(item.tokens) - ready, tokens=uncounted)
            steps[chunk] = running
        return steps

    def advance(self, steps: dict[Chunk, _Running]) -> None:
        """Hands out what the steps have made."""
        messages = []
        for chunk, running in steps.items():
            if chunk.result.done():
                messages += [_Message(running, event) for event in _take_step(running, chunk)]
        self._drop_ended()
        if messages and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_deliver, messages)

    def _grow(self, running: _Running, generations: list[_Running]) -> bool:
        """Finds room for a generation's next step, and says whether there was any.

        If only older generations have room, this one keeps what it has and waits.
        """
        while not running.stream.grow(running.tokens):
            younger = generations[generations.index(running) + 1 :]
            candidates = [*_stalled(generations), *reversed(younger)]
            if not _set_aside_one(candidates):
                return False
        return True

    def _admit(self, running: _Running, generations: list[_Running]) -> bool:
        """Finds room for a generation that has none, and says whether there was any.

        It takes no room from one that is being read, or two could set each other aside at every token.
        """
        while sum(other.admitted for other in generations) >= _MOST_RUNNING or not running.stream.admit(running.tokens):
            if not _set_aside_one(_stalled(generations)):
                return False
        running.admitted = True
        return True

    def _drop_ended(self) -> None:
        for ended in [running for running in self._all if running.over]:
            self._all.remove(ended)
            if ended.admitted:
                ended.stream.release()


def _take_step(running: _Running, finished: Chunk) -> list[Event]:
    """Moves a generation on by a step that has been run, and returns what its reader is to be told."""
    error = finished.result.exception()
    if isinstance(error, Exception):
        running.over = True
        return [error]
    [output] = finished.result.result()
    token = output.find(SampledToken) if output.finite_kv else _NOT_FINITE
    if token is None:  # it was a part of the prefill
        return []
    running.tokens = (*running.tokens, token.id)
    running.sent += 1
    generation = running.stream.generation
    if running.sent == generation.max_tokens or token.id in generation.stop_tokens or not token.finite:
        running.over = True
        return [token, None]
    return [token]


def _stalled(generations: list[_Running]) -> list[_Running]:
    return [running for running in generations if running.stalled]


def _set_aside_one(candidates: list[_Running]) -> bool:
    """Takes the room of the first that has any, and says whether one did."""
    for running in candidates:
        if running.admitted:
            running.stream.release()
            running.admitted = False
            return True
    return False


def _deliver(messages: list[_Message]) -> None:
    for message in messages:
        message.running.queue.put_nowait(message.event)
