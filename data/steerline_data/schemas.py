"""The columns of the service's tables, on the wire and on disk."""

import pyarrow as pa

_KEY = [("row", pa.int64()), ("id", pa.string())]
_PER_CHOICE = pa.list_(pa.float64())
_PLACE = [("layer", pa.int32()), ("position", pa.int32()), ("token_id", pa.int32())]

SCORE = pa.schema(
    [*_KEY, ("probs", _PER_CHOICE), ("logprobs", _PER_CHOICE), ("mass", pa.float64()), ("expected", pa.float64())]
)
SWEEP = pa.schema(
    [
        *_KEY,
        ("vector", pa.string()),
        ("layer", pa.int32()),
        ("op", pa.string()),
        ("scale", pa.string()),
        ("alpha", pa.float64()),
        ("probs", _PER_CHOICE),
        ("expected", pa.float64()),
        ("logprobs", _PER_CHOICE),
        ("mass", pa.float64()),
    ]
)
GENERATE = pa.schema(
    [*_KEY, ("text", pa.string()), ("token_ids", pa.list_(pa.int32())), ("finish_reason", pa.string())]
)
READINGS = pa.field("readings", pa.list_(pa.list_(pa.float64())))  # of a monitored generation: [tokens, monitors]
PROJECTIONS = pa.schema([*_KEY, *_PLACE, ("vector", pa.string()), ("projection", pa.float32())])


def activations(hidden: int) -> pa.Schema:
    return pa.schema([*_KEY, *_PLACE, ("activation", pa.list_(pa.float32(), hidden))])
