"""The generations that an engine advances step by step, on the scheduler's thread."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any

from steerline_server.engines.base import Decoder, Generation, Token

_SLOTS = 32  # later generations wait for one


@dataclass(eq=False)
class _Running:
    generation: Generation
    stream: Any
    emit: Callable[[Token | Exception | None], object]
    made: int = 0
    over: bool = False


class Decoding:
    def __init__(self, decoder: Decoder, wake: Callable[[], None]) -> None:
        self._decoder, self._wake = decoder, wake
        # Appended to by the event loop; only the scheduler's thread removes.
        self.running: list[_Running] = []

    async def generate(self, generation: Generation) -> AsyncGenerator[Token]:
        """Closing the generator frees its slot."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Token | Exception | None] = asyncio.Queue()  # holds max_tokens small records at most
        stream = self._decoder.start(generation)
        running = _Running(generation, stream, lambda made: loop.call_soon_threadsafe(queue.put_nowait, made))
        self.running.append(running)
        self._wake()
        try:
            while made := await queue.get():
                if isinstance(made, Exception):
                    raise made
                yield made
        finally:
            running.over = True

    def step(self) -> Exception | None:
        """Returns the first failure, if any."""
        for ended in [one for one in self.running if one.over]:
            self.running.remove(ended)
        active = self.running[:_SLOTS]
        try:
            tokens = self._decoder.step([one.stream for one in active])
        except Exception as error:  # the batch's cache is half written, so none of it can go on
            tokens = [error] * len(active)
        for one, token in zip(active, tokens, strict=True):
            if isinstance(token, Exception):
                one.over = True
                one.emit(token)
            elif token is not None:
                one.emit(token)
                one.made += 1
                if one.made == one.generation.max_tokens or token.id in one.generation.stop_tokens or not token.finite:
                    one.over = True
                    one.emit(None)
        return next((token for token in tokens if isinstance(token, Exception)), None)
