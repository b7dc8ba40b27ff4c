"""The scheduler's generations over a real engine, advanced by hand, so that a test can count steps and order them."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field

from steerline_server.engines.base import never_pause, nothing_follows
from steerline_server.engines.generation import SampledToken
from steerline_server.scheduling.batch import compute
from steerline_server.scheduling.chunks import Usage
from steerline_server.scheduling.generations import Generations


@dataclass
class Caller:
    tokens: list[SampledToken] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)  # the step at which each token came
    task: asyncio.Task | None = None
    releases: int = 0  # how often it gave up its room in the pool, which it does once at its end

    @property
    def was_set_aside(self):
        return self.releases > 1


class Stepper:
    """Stands between `Generations` and the engine, in place of the scheduler's thread."""

    def __init__(self, engine, prefill_tokens=512):
        self._engine = engine
        self._generations = Generations(self, prefill_tokens, wake=lambda: None)
        self._loop = asyncio.new_event_loop()
        self._callers = []
        self.steps = 0

    def start(self, generation):
        """Queues a generation, and returns the caller that gathers its tokens."""
        caller = Caller()

        async def read():
            async with aclosing(self._generations.generate(generation, Usage(), backlog=16)) as tokens:
                async for token in tokens:
                    caller.tokens.append(token)
                    caller.steps.append(self.steps)

        caller.task = self._loop.create_task(read())
        self._callers.append(caller)
        self._let_callers_run()
        return caller

    def stream(self, generation):
        """Returns the engine's stream for the caller that has just started, and counts its releases."""
        caller = self._callers[-1]
        stream = self._engine.stream(generation)
        release = stream.release

        def counted_release():
            caller.releases += 1
            release()

        stream.release = counted_release
        return stream

    def cancel(self, caller):
        caller.task.cancel()
        self._let_callers_run()

    def step(self):
        """Runs one urgent batch."""
        self.steps += 1
        chunks = self._generations.next_steps()
        if chunks:
            items = [chunk.items[0] for chunk in chunks]
            outputs = compute(self._engine, items, never_pause, nothing_follows).outputs
            for chunk, output in zip(chunks, outputs, strict=True):
                chunk.result.set_result([output])
        self._generations.advance(chunks)
        self._let_callers_run()

    def finish(self):
        """Steps until every generation has ended, and raises what any caller was sent."""
        deadline = self.steps + 2000
        while self._generations.have_work():
            assert self.steps < deadline, "the generations do not end"
            self.step()
        for caller in self._callers:
            if not caller.task.cancelled():
                caller.task.result()

    def close(self):
        for caller in self._callers:
            caller.task.cancel()
        self._let_callers_run()
        self._loop.close()

    def _let_callers_run(self):
        for _ in range(3):  # the tokens are delivered, the readers wake, and their tasks end
            self._loop.run_until_complete(asyncio.sleep(0))
