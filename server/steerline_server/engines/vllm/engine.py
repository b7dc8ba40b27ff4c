"""The service's engine on vLLM's async engine."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace

from steerline_server.engines.base import Generation, Item, Output, Token
from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.vllm.generating import run_generation
from steerline_server.engines.vllm.link import Link
from steerline_server.engines.vllm.options import model_info
from steerline_server.engines.vllm.scoring import run_items
from steerline_server.engines.vllm.start import engine_config

_PAUSE_SECONDS = 0.02


class VllmEngine:
    def __init__(self, checkpoint: Checkpoint, dtype: str | None, max_steers: int, flags: Sequence[str]) -> None:
        config = engine_config(checkpoint, dtype, max_steers, flags)
        self._link = Link(config)
        self.info = replace(model_info(config), model=checkpoint.name, revision=checkpoint.revision)
        self.batch_tokens = 2048 if self.info.device == "cpu" else 4 * config.scheduler_config.max_num_batched_tokens

    def run(self, items: Sequence[Item], pause: Callable[[], None]) -> tuple[list[Output], float]:
        future = self._link.submit(run_items(self._link, items, self.info.hidden))
        try:
            while not wait([future], _PAUSE_SECONDS).done:
                pause()
            return future.result()
        finally:
            future.cancel()

    async def generate(self, generation: Generation) -> AsyncGenerator[Token]:
        tokens: asyncio.Queue[Token | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def emit(token: Token | None) -> None:
            loop.call_soon_threadsafe(tokens.put_nowait, token)

        future = self._link.submit(run_generation(self._link, generation, self.info.hidden, emit))
        future.add_done_callback(lambda _: emit(None))
        try:
            while token := await tokens.get():
                yield token
            future.result()
        finally:
            future.cancel()
