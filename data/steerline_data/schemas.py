"""The columns of the service's tables, on the wire and on disk. docs/formats.md describes them."""

import pyarrow as pa

_KEY = [("row", pa.int64()), ("id", pa.string())]
_PER_CHOICE = pa.list_(pa.float64())
_PROBS = ("probs", _PER_CHOICE)
_LOGPROBS = ("logprobs", _PER_CHOICE)
_MASS = ("mass", pa.float64())
_EXPECTED = ("expected", pa.float64())
_SCORE = [_PROBS, _LOGPROBS, _MASS, _EXPECTED]
_VECTOR = ("vector", pa.string())
_LAYER = ("layer", pa.int32())
_TOKEN = [("position", pa.int32()), ("token_id", pa.int32())]
_HEAD = ("head", pa.int32())
_PLACE = [_LAYER, *_TOKEN]
_CASE = ("case", pa.string())
_SITE = ("site", pa.string())
_KL = ("kl", pa.float64())
_GRID = [_VECTOR, _LAYER, ("op", pa.string()), ("scale", pa.string()), ("alpha", pa.float64())]

CASE = pa.schema([_CASE, *_GRID, _SITE])
SCORE = pa.schema([*_KEY, *_SCORE])
SWEEP = pa.schema([*_KEY, *_GRID, _PROBS, _EXPECTED, _LOGPROBS, _MASS, _CASE, _SITE, _KL])
LOSS = pa.schema([*_KEY, *CASE, ("tokens", pa.int32()), ("nll", pa.float64()), _KL])
TOKEN_LOSS = pa.schema([*_KEY, *CASE, *_TOKEN, ("logprob", pa.float64()), ("greedy", pa.bool_()), _KL])
# What says, in a patch's table, which run a row is of and what was patched in it.
GRID_POINT = pa.schema(
    [
        ("run", pa.string()),
        _SITE,
        _LAYER,
        _HEAD,
        ("position", pa.int32()),
        ("token", pa.string()),
        ("span", pa.string()),
    ]
)
PATCH = pa.schema([*_KEY, *GRID_POINT, *_SCORE])
# These follow where a patch has them: the name of a set of heads, a neuron, and an estimated change in the log-odds.
CELL = pa.field("cell", pa.string())
NEURON = pa.field("neuron", pa.int32())
CHANGE = pa.field("change", pa.float64())

_ATTENDING = [*_KEY, _LAYER, _HEAD, *_TOKEN, ("token", pa.string())]
ATTENTION = pa.schema(
    [*_ATTENDING, ("weights", pa.list_(pa.float32())), ("top_position", pa.int32()), ("top_token", pa.string())]
)
ATTENTION_TO_KEYS = pa.schema([*_ATTENDING, ("weight", pa.float32())])
LOGIT_ATTRIBUTION = pa.schema([*_KEY, _SITE, _LAYER, _HEAD, ("effect", pa.float64())])
EDGE = pa.schema([("source", pa.string()), ("target", pa.string()), ("input", pa.string())])
EDGE_SCORES = pa.schema([*EDGE, ("score", pa.float64()), ("pairs", pa.int64())])
FAITHFULNESS = pa.schema(
    [
        *_KEY,
        ("edges", pa.int32()),
        ("measure", pa.string()),
        ("prompt", pa.float64()),
        ("source", pa.float64()),
        ("circuit", pa.float64()),
    ]
)

# In half precision, a sweep, a loss and a patch end with what a few pushes too small to matter did: rounding alone.
PUSHES = 3
# Each push's change in the first choice's probability (a sweep), in the nll (a loss) or in the log-odds (a patch).
PUSH_EFFECTS = pa.field("push_effects", pa.list_(pa.float64()))
PUSH_EXPECTED = pa.field("push_expected", pa.list_(pa.float64()))  # in a sweep, each one's change in `expected`
PUSH_KL = pa.field("push_kl", pa.float64())  # in a sweep and a loss, their mean KL

_LENS = [("top_ids", pa.list_(pa.int32())), ("top_tokens", pa.list_(pa.string()))]
PROJECTIONS = pa.schema([*_KEY, *_PLACE, _VECTOR, ("projection", pa.float32()), _SITE])
STATE_LENS = pa.schema([*_KEY, *_PLACE, *_LENS, ("top_logprobs", pa.list_(pa.float32())), _SITE])
VECTOR_LENS = pa.schema([_VECTOR, _LAYER, *_LENS, ("top_logits", pa.list_(pa.float32()))])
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

# What a table of generated texts says of each text's prompt. `prefill_tokens` counts the last of its `prompt_ids`
# with which the reply began.
GENERATED_FROM = pa.schema(
    [("question", pa.string()), ("prompt_ids", pa.list_(pa.int32())), ("prefill_tokens", pa.int32())]
)


def generations(monitored: bool, cases: bool, sampled: bool) -> pa.Schema:
    """Returns the columns of generated texts. With `sampled`, a prompt has several samples."""
    columns = [*_KEY]
    if cases:
        columns += CASE
    if sampled:
        columns.append(("sample", pa.int32()))
    columns += [("text", pa.string()), ("token_ids", pa.list_(pa.int32())), ("finish_reason", pa.string())]
    if monitored:
        columns.append(("readings", pa.list_(pa.list_(pa.float64()))))  # [tokens, monitors]
    return pa.schema([*columns, *GENERATED_FROM])


def activations(width: int) -> pa.Schema:
    """Returns the columns of captured states that are `width` wide."""
    return pa.schema([*_KEY, *_PLACE, ("activation", pa.list_(pa.float32(), width)), _SITE])
