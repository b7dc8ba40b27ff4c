"""The shared path: runs a plan through the model's own blocks, computing no token's state twice."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from operator import is_
from typing import NamedTuple

import numpy as np
import torch

from steerline_data.sites import COMPONENTS
from steerline_server import metrics
from steerline_server.engines.base import CacheInfo, Following, ModelInfo, Pause
from steerline_server.engines.cache.batch import CachedBatch
from steerline_server.engines.generation import Generation, Stream
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.engines.planner.plan import Plan, make_plan
from steerline_server.engines.planner.trees import Index
from steerline_server.engines.readouts.next_token import NextToken
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.readouts.batch import READERS, BatchReaders, ReaderTypes
from steerline_server.engines.torch.readouts.sampling import Sampler
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.forward_pass import SharedPass
from steerline_server.engines.torch.shared.kv_pool import KVPool
from steerline_server.engines.torch.shared.next_token import NextTokenReader, SamplingStream
from steerline_server.engines.torch.shared.steps import Step, make_steps

_READERS: ReaderTypes = {**READERS, NextToken: NextTokenReader}


class _Planned(NamedTuple):
    items: Sequence[Item]
    batch: CachedBatch
    plan: Plan
    embedded: Index
    steps: list[Step]


def _reads(items: Sequence[Item], plan: Plan) -> list[list[Index]]:
    planned = iter(plan.reads)
    no_rows = np.zeros((1, 0, 0), np.int64)
    return [next(planned) if item.tokens else [no_rows] * len(item.readouts) for item in items]


class SharedPath:
    def __init__(self, decoder: Decoder, model: ModelInfo, kv_cache_bytes: int, prefix_cache_bytes: int) -> None:
        self._decoder, self._model = decoder, model
        self._pool = KVPool(decoder, kv_cache_bytes, prefix_cache_bytes)
        self._ahead: _Planned | None = None

    def cache_info(self) -> CacheInfo:
        return self._pool.info()

    def stream(self, generation: Generation) -> Stream:
        stream = SamplingStream(generation, self._pool.cache, self._decoder.layers, self._pool.sliding)
        stream.sampler = Sampler(generation, self._decoder.device)
        return stream

    def run(self, items: Sequence[Item], pause: Pause, following: Following) -> BatchOutput:
        if self._ahead and len(items) == len(self._ahead.items) and all(map(is_, items, self._ahead.items)):
            planned, self._ahead = self._ahead, None
        else:
            planned = self._plan(items)
        sound, ahead = False, None
        with closing(planned.batch) as batch:
            with metrics.stage("model"):
                forward = SharedPass(planned.steps, self._model, self._decoder)
                readers = BatchReaders(items, _reads(items, planned.plan), forward, _READERS)
                h, finite_kv = self._run_layers(planned, pause)
                self._pool.copy(batch.transfers.copies)
                self._pool.pack(batch.transfers.packs)
            # A GPU is still at work. What it will have computed counts as kept, so the next batch plans to share it.
            batch.fill()
            try:
                ahead = self._plan(later) if (later := following()) else None
                with metrics.stage("head"):
                    outputs = [Output(results) for results in readers.results(h)]
                    sound = bool(finite_kv) and all(output.is_finite() for output in outputs)
            finally:
                # Attention spreads a NaN to its row's neighbours, so a batch that has one keeps nothing.
                if sound:
                    batch.commit()
                    self._ahead = ahead or self._ahead
                elif ahead:
                    ahead.batch.close()
        if not sound:
            outputs = [output if output.results else Output((), finite_kv=False) for output in outputs]
        work = sum(step.layout.row_count for step in planned.steps if step.layout) / self._decoder.layers
        return BatchOutput(outputs, work)

    def _plan(self, items: Sequence[Item]) -> _Planned:
        decoder = self._decoder
        passing = [item for item in items if item.tokens]
        with metrics.stage("plan"), ExitStack() as on_failure:
            batch = CachedBatch(self._pool.cache, passing, decoder.layers, self._pool.state_cells)
            on_failure.callback(batch.close)
            pasts = batch.pasts()
            plan = make_plan(passing, decoder.layers, pasts)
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
