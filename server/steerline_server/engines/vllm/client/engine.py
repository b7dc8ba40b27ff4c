"""The service's engine on vLLM's async engine."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import wait
from dataclasses import replace

import msgspec
from vllm.config import VllmConfig

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import CacheInfo, Following, ModelInfo, Pause, SelfDrivenEngine, nothing_follows
from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.costs import UnsharedCosts
from steerline_server.engines.generation import Generation, SampledToken
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput
from steerline_server.engines.vllm.client.engine_client import EngineClient
from steerline_server.engines.vllm.client.generating import run_generation
from steerline_server.engines.vllm.client.scoring import run_items
from steerline_server.engines.vllm.client.start import engine_config, merged, what_is_awaited
from steerline_server.engines.vllm.options import SITES, PluginOptions, how_to_switch_on, model_info, with_sites
from steerline_server.engines.vllm.packing import CasePacker
from steerline_server.engines.vllm.payloads import ModelParts
from steerline_server.limits import OverLimit

_PAUSE_SECONDS = 0.02
_CPU_BATCH_TOKENS = 2048
_STEPS_IN_A_BATCH = 4  # of vLLM's, on other devices


class VllmEngine(SelfDrivenEngine):
    def __init__(self, checkpoint: Checkpoint, dtype: str | None, max_steers: int, flags: Sequence[str]) -> None:
        with merged(checkpoint, dtype) as loadable:
            config = engine_config(loadable, dtype, max_steers, flags)
            print(what_is_awaited(config), file=sys.stderr, flush=True)
            self._client = EngineClient(config)
        try:
            checkpoint.check_unchanged()
        except SteerlineError:
            self._client.close()
            raise
        self.info = replace(self._found_by_workers(config), model=checkpoint.name, revision=checkpoint.revision)
        self._packer = CasePacker(self.info, PluginOptions.of(config))
        if self.info.device == "cpu":
            self.batch_tokens = _CPU_BATCH_TOKENS
        else:
            self.batch_tokens = _STEPS_IN_A_BATCH * config.scheduler_config.max_num_batched_tokens
        # Each case is a request of its own. vLLM's prefix cache may spare some of that, in whole blocks.
        self.costs = UnsharedCosts()
        self.default_prompt_tokens = self.info.max_tokens
        self.longest_generation = self.info.max_tokens

    def _found_by_workers(self, config: VllmConfig) -> ModelInfo:
        replies = self._client.submit(self._client.ask_workers("steerline_parts")).result()
        all_parts = [msgspec.msgpack.decode(reply, type=ModelParts) for reply in replies]
        info = with_sites(model_info(config), dict(all_parts[0].site_widths))
        info = replace(info, module_outputs=all(parts.module_outputs for parts in all_parts))
        switched_off = [site for site in SITES if site not in PluginOptions.of(config).sites]
        remedies = {str(site): how_to_switch_on(site) for site in switched_off}
        info = replace(info, site_remedies={**info.site_remedies, **remedies})
        if any(parts.has_head for parts in all_parts):
            return replace(info, readouts=(*info.readouts, "kl", "lens"))
        no_lens = f"on vLLM, {info.model} has no lens: no one norm leads from its last layer to its head"
        return replace(info, refusals={"lens": no_lens})

    def cache_info(self) -> CacheInfo:
        return CacheInfo()

    def run(self, items: Sequence[Item], pause: Pause, following: Following = nothing_follows) -> BatchOutput:
        future = self._client.submit(run_items(self._client, items, self._packer, self.info))
        try:
            while not wait([future], _PAUSE_SECONDS).done:
                pause()
            return future.result()
        finally:
            future.cancel()

    async def generate(self, generation: Generation, backlog: int) -> AsyncGenerator[SampledToken]:
        tokens: asyncio.Queue[SampledToken | None] = asyncio.Queue()  # None follows the last one
        loop = asyncio.get_running_loop()

        def emit(token: SampledToken | None) -> None:  # in the thread of vLLM's loop
            loop.call_soon_threadsafe(arrive, token)

        def arrive(token: SampledToken | None) -> None:  # in the caller's loop
            tokens.put_nowait(token)
            if tokens.qsize() > backlog:  # vLLM cannot pause one request
                future.cancel()

        future = self._client.submit(run_generation(self._client, generation, self._packer, emit))
        future.add_done_callback(lambda _: emit(None))
        try:
            while token := await tokens.get():
                yield token
            if future.cancelled():
                raise OverLimit(f"the caller fell {backlog} tokens behind, and its generation was ended; read faster")
            future.result()
        finally:
            future.cancel()
