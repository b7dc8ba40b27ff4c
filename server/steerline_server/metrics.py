"""Prometheus metrics. docs/deployment.md lists them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from steerline_server.engines.base import CacheInfo


class _CacheCollector(Collector):
    def __init__(self) -> None:
        self.source: Callable[[], CacheInfo] = CacheInfo

    def collect(self) -> Iterator[Metric]:
        info = self.source()
        yield GaugeMetricFamily("steerline_kv_cache_bytes", "The budget for keys and values", info.kv_cache_bytes)
        yield GaugeMetricFamily("steerline_kv_cache_used_bytes", "The part of it that is filled", info.used_bytes)
        yield GaugeMetricFamily("steerline_prefix_cache_bytes", "What finished calls may keep", info.prefix_cache_bytes)
        yield CounterMetricFamily("steerline_prefix_cache_queried_tokens", "Tokens looked for", info.queried_tokens)
        yield CounterMetricFamily("steerline_prefix_cache_hit_tokens", "Tokens found", info.hit_tokens)


REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
CACHE = _CacheCollector()
REGISTRY.register(CACHE)

REQUESTS = Counter("steerline_requests", "Finished calls", ["method", "outcome"], registry=REGISTRY)
ACTIVE = Gauge("steerline_active_calls", "Calls that are waiting or running", registry=REGISTRY)
QUEUED = Gauge("steerline_queued_tokens", "Work that is waiting for the model", registry=REGISTRY)
RESULTS = Gauge("steerline_result_bytes", "Results that are being computed, or wait for a reader", registry=REGISTRY)
COMPUTED = Counter("steerline_tokens_computed", "Passes of one token through all layers", registry=REGISTRY)
SAVED = Counter("steerline_tokens_saved", "Passes that sharing and stopping early avoided", registry=REGISTRY)
STAGES = Counter("steerline_stage_seconds", "Processor time of the thread that does it", ["stage"], registry=REGISTRY)
LATENCY = Histogram(
    "steerline_request_seconds",
    "From a call's start to its end",
    ["method"],
    buckets=[0.005 * 2**power for power in range(18)],
    registry=REGISTRY,
)
BATCH = Histogram(
    "steerline_batch_tokens", "The work in each batch", buckets=[2**power for power in range(17)], registry=REGISTRY
)


class _StageClock(threading.local):
    counted_seconds = 0.0  # the processor time of this thread that has gone to some stage


_clock = _StageClock()


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Counts the block's processor time towards a stage. The block must not await.

    A stage inside it, as of a batch that cuts in, is counted only as itself.
    """
    began = time.thread_time()
    counted_before = _clock.counted_seconds
    try:
        yield
    finally:
        spent = time.thread_time() - began
        in_inner_stages = _clock.counted_seconds - counted_before
        STAGES.labels(name).inc(max(spent - in_inner_stages, 0))
        _clock.counted_seconds = counted_before + spent
