"""The columns of the service's tables, on the wire and on disk. docs/formats.md describes them."""

import pyarrow as pa

_KEY = [("row", pa.int64()), ("id", pa.string())]
_PER_CHOICE = pa.list_(pa.float64())
_SCORE = [("probs", _PER_CHOICE), ("logprobs", _PER_CHOICE), ("mass", pa.float64()), ("expected", pa.float64())]
_TOKEN = [("position", pa.int32()), ("token_id", pa.int32())]
_PLACE = [("layer", pa.int32()), *_TOKEN]
_CASE, _SITE, _KL = ("case", pa.string()), ("site", pa.string()), ("kl", pa.float64())
_GRID = [
    ("vector", pa.string()),
    ("layer", pa.int32()),
    ("op", pa.string()),
    ("scale", pa.string()),
    ("alpha", pa.float64()),
]

CASE = pa.schema([_CASE, *_GRID, _SITE])
SCORE = pa.schema([*_KEY, *_SCORE])
SWEEP = pa.schema([*_KEY, *_GRID, _SCORE[0], _SCORE[3], *_SCORE[1:3], _CASE, _SITE, _KL])
LOSS = pa.schema([*_KEY, *CASE, ("tokens", pa.int32()), ("nll", pa.float64()), _KL])
TOKEN_LOSS = pa.schema([*_KEY, *CASE, *_TOKEN, ("logprob", pa.float64()), ("greedy", pa.bool_()), _KL])
CELL = pa.schema(
    [
        ("run", pa.string()),
        _SITE,
        ("layer", pa.int32()),
        ("head", pa.int32()),
        ("position", pa.int32()),
        ("token", pa.string()),
        ("span", pa.string()),
    ]
)
PATCH = pa.schema([*_KEY, *CELL, *_SCORE])
# In half precision, a sweep, a loss and a patch end with what a few pushes too small to matter did: rounding alone.
PUSHES = 3
# Each push's change in the first choice's probability (a sweep), in the nll (a loss) or in the log-odds (a patch).
PUSH_EFFECTS = pa.field("push_effects", pa.list_(pa.float64()))
PUSH_EXPECTED = pa.field("push_expected", pa.list_(pa.float64()))  # in a sweep, each one's change in `expected`
PUSH_KL = pa.field("push_kl", pa.float64())  # in a sweep and a loss, their mean KL
_LENS = [("top_ids", pa.list_(pa.int32())), ("top_tokens", pa.list_(pa.string()))]
PROJECTIONS = pa.schema([*_KEY, *_PLACE, ("vector", pa.string()), ("projection", pa.float32()), _SITE])
STATE_LENS = pa.schema([*_KEY, *_PLACE, *_LENS, ("top_logprobs", pa.list_(pa.float32())), _SITE])
VECTOR_LENS = pa.schema([*_GRID[:2], *_LENS, ("top_logits", pa.list_(pa.float32()))])
FEATURES = pa.schema(
    [
        *_KEY,
        *_PLACE,
        ("features", pa.list_(pa.int32())),
        ("activations", pa.list_(pa.float32())),
        _SITE,
        ("squared_error", pa.float32()),
        ("squared_deviation", pa.float32()),
    ]
)


def generations(monitored: bool, cases: bool, sampled: bool) -> pa.Schema:
    """With `sampled`, a prompt has several samples."""
    columns = [*_KEY]
    if cases:
        columns += CASE
    if sampled:
        columns.append(("sample", pa.int32()))
    columns += [("text", pa.string()), ("token_ids", pa.list_(pa.int32())), ("finish_reason", pa.string())]
    if monitored:
        columns.append(("readings", pa.list_(pa.list_(pa.float64()))))  # [tokens, monitors]
    return pa.schema(columns)


def activations(width: int) -> pa.Schema:
    return pa.schema([*_KEY, *_PLACE, ("activation", pa.list_(pa.float32(), width)), _SITE])
