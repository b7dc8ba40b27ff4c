"""The shared path: runs a plan through the model's own blocks, computing no token's state twice."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from operator import is_
from typing import NamedTuple

import torch

from steerline_data.sites import COMPONENTS
from steerline_server import metrics
from steerline_server.engines.base import CacheInfo, Following, ModelInfo, Pause
from steerline_server.engines.cache.batch import CachedBatch
from steerline_server.engines.cache.pool_stream import PoolStream
from steerline_server.engines.generation import Generation, Stream
from steerline_server.engines.items import Item, Output
from steerline_server.engines.planner.plan import Plan, make_plan
from steerline_server.engines.planner.trees import Index
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.readouts.sampling import Sampler
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.kv_pool import KVPool
from steerline_server.engines.torch.shared.readouts import Readouts
from steerline_server.engines.torch.shared.steps import Step, make_steps


class _Planned(NamedTuple):
    items: Sequence[Item]
    batch: CachedBatch
    plan: Plan
    embedded: Index
    steps: list[Step]


class SharedPath:
    def __init__(self, decoder: Decoder, model: ModelInfo, kv_cache_bytes: int, prefix_cache_bytes: int) -> None:
        self._decoder, self._model, self.head = decoder, model, decoder
        self._pool = KVPool(decoder, kv_cache_bytes, prefix_cache_bytes)
        self._ahead: _Planned | None = None

    def cache_info(self) -> CacheInfo:
        return self._pool.info()

    def stream(self, generation: Generation) -> Stream:
        sampler = Sampler(generation.sample, self._decoder.device)
        return PoolStream(generation, self._pool.cache, self._decoder.layers, sampler, self._pool.sliding)

    def run(self, items: Sequence[Item], pause: Pause, following: Following) -> tuple[list[Output], float]:
        if self._ahead and len(items) == len(self._ahead.items) and all(map(is_, items, self._ahead.items)):
            planned, self._ahead = self._ahead, None
        else:
            planned = self._plan(items)
        sound, ahead = False, None
        with closing(planned.batch) as batch:
            with metrics.stage("model"):
                readouts = Readouts(items, planned.plan, planned.steps, self._model, self._decoder)
                h, finite_kv = self._run_layers(planned, pause)
                self._pool.copy(batch.transfers.copies)
                self._pool.pack(batch.transfers.packs)
            # A GPU is still at work. What it will have computed counts as kept, so the next batch plans to share it.
            batch.fill()
            try:
                ahead = self._plan(later) if (later := following()) else None
                with metrics.stage("head"):
                    outputs = readouts.outputs(h)
                    sound = bool(finite_kv) and all(output.finite() for output in outputs)
            finally:
                # Attention spreads a NaN to its row's neighbours, so a batch that has one keeps nothing.
                if sound:
                    batch.commit()
                    self._ahead = ahead or self._ahead
                elif ahead:
                    ahead.batch.close()
        for item, output in () if sound else zip(items, outputs, strict=True):
            output.finite_kv = item.stream is None or item.sample is not None
        return outputs, sum(step.layout.row_count for step in planned.steps if step.layout) / self._decoder.layers

    def _plan(self, items: Sequence[Item]) -> _Planned:
        decoder = self._decoder
        with metrics.stage("plan"), ExitStack() as on_failure:
            batch = CachedBatch(self._pool.cache, items, decoder.layers, self._pool.state_cells)
            on_failure.callback(batch.close)
            pasts = batch.pasts()
            plan = make_plan(items, decoder.layers, pasts)
            batch.reserve(plan, pasts)
            embedded, steps = make_steps(plan, decoder.attention, decoder.sites, decoder.device, batch.transfers)
            on_failure.pop_all()
        return _Planned(items, batch, plan, embedded, steps)

    def _run_layers(self, planned: _Planned, pause: Pause) -> tuple[torch.Tensor, torch.Tensor]:
        """The last layer's output, and whether its keys and values are finite. Nothing here waits for the device."""
        decoder, pool, device = self._decoder, self._pool, self._decoder.device
        _, _, plan, embedded, steps = planned
        decoder.extend_rotary_tables(int(plan.position.max(initial=0)) + 1)

        h = decoder.embed(upload(plan.token[embedded], device), upload(plan.position[embedded], device))
        buffer = h[:0]
        for layer, step in enumerate(steps):  # h is [the rows at hand, hidden]
            if "resid_pre" in step.visits:
                step.visits["resid_pre"](h)
            lent = h if step.lend is None else h.index_select(0, step.lend)
            if step.keep is not None:
                h = h.index_select(0, step.keep)
            if step.layout:
                inside = {site: step.visits[site] for site in COMPONENTS[1:-1] if site in step.visits}
                h, buffer = decoder.block(layer, h, lent, step.layout, pool.layers[layer], pause, inside)
            if step.store_kv:
                pool.store_kv(layer, buffer, step.store_kv)
            if step.load is not None:
                h = torch.cat([h, pool.load_states(layer, step.load)])
            if step.fork is not None:
                h = h.index_select(0, step.fork)
            if "resid_post" in step.visits:
                step.visits["resid_post"](h)
            if step.store_states:
                pool.store_states(layer, h, step.store_states)
        return h, buffer.isfinite().all()
