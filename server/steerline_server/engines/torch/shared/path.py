"""The shared path: plans a batch, and runs it through the model's own blocks, computing no token's state twice."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from steerline_server import metrics
from steerline_server.engines.base import CacheInfo, Following, ModelInfo, Pause
from steerline_server.engines.cache.batch import CachedBatch
from steerline_server.engines.generation import Generation, Stream
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.engines.planner.indices import Rows
from steerline_server.engines.planner.phases import make_plan
from steerline_server.engines.planner.plan import Plan
from steerline_server.engines.readouts.next_token import NextToken
from steerline_server.engines.torch.readouts.batch import READERS, BatchReaders
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.forward_pass import SharedPass
from steerline_server.engines.torch.shared.kv_pool import KVPool
from steerline_server.engines.torch.shared.layers import FinalStates, run_layers
from steerline_server.engines.torch.shared.next_token import NextTokenReader, SamplingStream
from steerline_server.engines.torch.shared.steps import LayerStep, make_steps

_NO_ROWS: Rows = np.zeros((1, 0, 0), np.int64)  # one case, no sites and no tokens


class _PlannedBatch(NamedTuple):
    items: Sequence[Item]
    cached: CachedBatch  # which is open, and must be closed
    plan: Plan  # of the items that have tokens. The others, such as a direction's lens, use only the head.
    steps: list[LayerStep]

    def is_for(self, items: Sequence[Item]) -> bool:
        if len(items) != len(self.items):
            return False
        return all(item is planned for item, planned in zip(items, self.items, strict=True))

    def rows_read(self) -> list[list[Rows]]:
        """Returns the rows of each readout of each item."""
        reads = iter(self.plan.reads)
        return [next(reads) if item.tokens else [_NO_ROWS] * len(item.readouts) for item in self.items]


class SharedPath:
    def __init__(self, decoder: Decoder, model: ModelInfo, kv_cache_bytes: int, prefix_cache_bytes: int) -> None:
        self.reader_types = READERS | {NextToken: NextTokenReader}  # to which the engine may add
        self._decoder = decoder
        self._model = model
        self._pool = KVPool(decoder, kv_cache_bytes, prefix_cache_bytes)
        # The scheduler runs a batch that `following` gave out before it gives out another, and with the very same
        # items, even if their callers have left. So there is at most one of these, and it is always closed.
        self._planned_ahead: _PlannedBatch | None = None

    def cache_info(self) -> CacheInfo:
        return self._pool.info()

    def stream(self, generation: Generation) -> Stream:
        return SamplingStream(generation, self._pool, self._decoder)

    def run(self, items: Sequence[Item], pause: Pause, following: Following) -> BatchOutput:
        """Does what `Engine.run` says. Another batch may run inside this one, at any call of `pause`."""
        if self._planned_ahead is not None and self._planned_ahead.is_for(items):
            batch = self._planned_ahead
            self._planned_ahead = None
        else:
            batch = self._plan(items)
        with closing(batch.cached):  # which takes back whatever the batch has stored and not committed
            with metrics.stage("model"):
                forward = SharedPass(batch.steps, self._model, self._decoder)
                # As they are made, the readers add their reads to the steps' site hooks.
                readers = BatchReaders(items, batch.rows_read(), forward, self.reader_types)
                final = run_layers(batch.plan, batch.steps, self._decoder, self._pool, pause)
                # A stored token that forked from the pool takes its lower layers from its unsteered twin's slot.
                self._pool.copy(batch.cached.transfers.copies)
                self._pool.pack(batch.cached.transfers.packings)  # of the tokens that a sliding window has passed
            outputs = self._finish(batch, readers, final, following)
        row_passes = sum(len(step.indices.rows.running) for step in batch.steps)
        return BatchOutput(outputs, work=row_passes / self._decoder.layers)

    def _plan(self, items: Sequence[Item]) -> _PlannedBatch:
        decoder = self._decoder
        with_tokens = [item for item in items if item.tokens]
        with metrics.stage("plan"), ExitStack() as on_failure:
            cached = CachedBatch(self._pool.cache, with_tokens, decoder.layers, self._pool.state_slots)
            on_failure.callback(cached.close)
            plan = make_plan(with_tokens, cached.look_up(), decoder.layers)
            cached.reserve(plan)
            steps = make_steps(plan, cached.transfers, decoder.attention, decoder.sites, decoder.device)
            on_failure.pop_all()
        return _PlannedBatch(items, cached, plan, steps)

    def _finish(
        self, batch: _PlannedBatch, readers: BatchReaders, final: FinalStates, following: Following
    ) -> list[Output]:
        """Plans the following batch, takes this one's results, and lets the pool keep its work if they are finite."""
        # A GPU is still at work. What it will have computed counts as stored, so the following batch plans to use it.
        batch.cached.publish()
        with ExitStack() as unless_committed:
            ahead = None
            if following_items := following():
                ahead = self._plan(following_items)
                unless_committed.callback(ahead.cached.close)
            with metrics.stage("head"):
                outputs = [Output(results) for results in readers.results(final.states)]
                is_finite = bool(final.finite_kv) and all(output.is_finite() for output in outputs)

            if not is_finite:
                # Attention spreads a NaN to other items' rows, so the pool keeps nothing of this batch. The scheduler
                # then runs each item whose output is not finite by itself.
                return list(map(_without_stored_keys, batch.items, outputs))
            batch.cached.commit()
            unless_committed.pop_all()
        if ahead is not None:
            self._planned_ahead = ahead
        return outputs


def _without_stored_keys(item: Item, output: Output) -> Output:
    """A prefill reads nothing, and its stored keys and values were all that it was for. So it has failed."""
    is_prefill = not item.readouts
    return Output(results=(), finite_kv=False) if is_prefill else output
