"""Prometheus metrics. docs/deployment.md lists them."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

REQUESTS = Counter("steerline_requests", "Finished calls", ["method", "outcome"], registry=REGISTRY)
ACTIVE = Gauge("steerline_active_calls", "Calls that are waiting or running", registry=REGISTRY)
QUEUED = Gauge("steerline_queued_tokens", "Work that is waiting for the model", registry=REGISTRY)
COMPUTED = Counter("steerline_tokens_computed", "Passes of one token through all layers", registry=REGISTRY)
SAVED = Counter("steerline_tokens_saved", "Passes that sharing and stopping early avoided", registry=REGISTRY)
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
