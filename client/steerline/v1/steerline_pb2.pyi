from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Steer(_message.Message):
    __slots__ = ("vector", "layers", "op", "alpha", "scale", "keep_norm", "positions", "from_layer", "when", "site", "heads", "subspace", "sae", "feature")
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    KEEP_NORM_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    FROM_LAYER_FIELD_NUMBER: _ClassVar[int]
    WHEN_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    SUBSPACE_FIELD_NUMBER: _ClassVar[int]
    SAE_FIELD_NUMBER: _ClassVar[int]
    FEATURE_FIELD_NUMBER: _ClassVar[int]
    vector: str
    layers: _containers.RepeatedScalarFieldContainer[int]
    op: str
    alpha: float
    scale: str
    keep_norm: bool
    positions: str
    from_layer: int
    when: Gate
    site: str
    heads: _containers.RepeatedScalarFieldContainer[int]
    subspace: _containers.RepeatedScalarFieldContainer[str]
    sae: str
    feature: int
    def __init__(self, vector: _Optional[str] = ..., layers: _Optional[_Iterable[int]] = ..., op: _Optional[str] = ..., alpha: _Optional[float] = ..., scale: _Optional[str] = ..., keep_norm: bool = ..., positions: _Optional[str] = ..., from_layer: _Optional[int] = ..., when: _Optional[_Union[Gate, _Mapping]] = ..., site: _Optional[str] = ..., heads: _Optional[_Iterable[int]] = ..., subspace: _Optional[_Iterable[str]] = ..., sae: _Optional[str] = ..., feature: _Optional[int] = ...) -> None: ...

class Case(_message.Message):
    __slots__ = ("name", "steers", "system")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEERS_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_FIELD_NUMBER: _ClassVar[int]
    name: str
    steers: _containers.RepeatedCompositeFieldContainer[Steer]
    system: str
    def __init__(self, name: _Optional[str] = ..., steers: _Optional[_Iterable[_Union[Steer, _Mapping]]] = ..., system: _Optional[str] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("name", "text", "start", "stop", "own_reply")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    OWN_REPLY_FIELD_NUMBER: _ClassVar[int]
    name: str
    text: str
    start: int
    stop: int
    own_reply: bool
    def __init__(self, name: _Optional[str] = ..., text: _Optional[str] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ..., own_reply: bool = ...) -> None: ...

class Gate(_message.Message):
    __slots__ = ("vector", "above", "below")
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    ABOVE_FIELD_NUMBER: _ClassVar[int]
    BELOW_FIELD_NUMBER: _ClassVar[int]
    vector: str
    above: float
    below: float
    def __init__(self, vector: _Optional[str] = ..., above: _Optional[float] = ..., below: _Optional[float] = ...) -> None: ...

class ChatMessage(_message.Message):
    __slots__ = ("role", "content", "json")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    json: str
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ..., json: _Optional[str] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("id", "text", "token_ids", "messages", "prefill", "choices", "values", "steers", "spans", "source", "choice_ids", "encoding")
    ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    STEERS_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CHOICE_IDS_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    id: str
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    messages: _containers.RepeatedCompositeFieldContainer[ChatMessage]
    prefill: str
    choices: _containers.RepeatedScalarFieldContainer[str]
    values: _containers.RepeatedScalarFieldContainer[float]
    steers: _containers.RepeatedCompositeFieldContainer[Steer]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    source: Prompt
    choice_ids: _containers.RepeatedCompositeFieldContainer[TokenIds]
    encoding: Encoding
    def __init__(self, id: _Optional[str] = ..., text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., messages: _Optional[_Iterable[_Union[ChatMessage, _Mapping]]] = ..., prefill: _Optional[str] = ..., choices: _Optional[_Iterable[str]] = ..., values: _Optional[_Iterable[float]] = ..., steers: _Optional[_Iterable[_Union[Steer, _Mapping]]] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., source: _Optional[_Union[Prompt, _Mapping]] = ..., choice_ids: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ..., encoding: _Optional[_Union[Encoding, _Mapping]] = ...) -> None: ...

class Encoding(_message.Message):
    __slots__ = ("context", "choices", "spans", "from_text")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    FROM_TEXT_FIELD_NUMBER: _ClassVar[int]
    context: _containers.RepeatedScalarFieldContainer[int]
    choices: _containers.RepeatedCompositeFieldContainer[TokenIds]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    from_text: bool
    def __init__(self, context: _Optional[_Iterable[int]] = ..., choices: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., from_text: bool = ...) -> None: ...

class TokenIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("tokens", "computed_tokens", "queue_seconds", "compute_seconds")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    computed_tokens: float
    queue_seconds: float
    compute_seconds: float
    def __init__(self, tokens: _Optional[int] = ..., computed_tokens: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("model", "revision", "layers", "hidden", "dtype", "engine", "path", "device", "limits", "vectors", "vectors_hash", "fingerprint", "results_format", "path_reason", "kernels", "sites", "operators", "readouts", "cache", "site_widths", "heads", "saes", "architecture", "adds_bos", "saes_with_bos", "pad_tokens", "kernels_reason", "weights_dtype", "sae_features", "kv_heads", "has_chat_template", "layer_widths", "attention_layers")
    class SiteWidthsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SaeFeaturesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class LayerWidthsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: LayerWidths
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[LayerWidths, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    VECTORS_HASH_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FORMAT_FIELD_NUMBER: _ClassVar[int]
    PATH_REASON_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    OPERATORS_FIELD_NUMBER: _ClassVar[int]
    READOUTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    SITE_WIDTHS_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    SAES_FIELD_NUMBER: _ClassVar[int]
    ARCHITECTURE_FIELD_NUMBER: _ClassVar[int]
    ADDS_BOS_FIELD_NUMBER: _ClassVar[int]
    SAES_WITH_BOS_FIELD_NUMBER: _ClassVar[int]
    PAD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_REASON_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DTYPE_FIELD_NUMBER: _ClassVar[int]
    SAE_FEATURES_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    HAS_CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    LAYER_WIDTHS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_LAYERS_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    layers: int
    hidden: int
    dtype: str
    engine: str
    path: str
    device: str
    limits: Limits
    vectors: _containers.RepeatedCompositeFieldContainer[VectorInfo]
    vectors_hash: str
    fingerprint: str
    results_format: int
    path_reason: str
    kernels: _containers.RepeatedScalarFieldContainer[str]
    sites: _containers.RepeatedScalarFieldContainer[str]
    operators: _containers.RepeatedScalarFieldContainer[str]
    readouts: _containers.RepeatedScalarFieldContainer[str]
    cache: CacheInfo
    site_widths: _containers.ScalarMap[str, int]
    heads: int
    saes: _containers.RepeatedScalarFieldContainer[str]
    architecture: str
    adds_bos: bool
    saes_with_bos: _containers.RepeatedScalarFieldContainer[str]
    pad_tokens: _containers.RepeatedScalarFieldContainer[int]
    kernels_reason: str
    weights_dtype: str
    sae_features: _containers.ScalarMap[str, int]
    kv_heads: int
    has_chat_template: bool
    layer_widths: _containers.MessageMap[str, LayerWidths]
    attention_layers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., layers: _Optional[int] = ..., hidden: _Optional[int] = ..., dtype: _Optional[str] = ..., engine: _Optional[str] = ..., path: _Optional[str] = ..., device: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., vectors: _Optional[_Iterable[_Union[VectorInfo, _Mapping]]] = ..., vectors_hash: _Optional[str] = ..., fingerprint: _Optional[str] = ..., results_format: _Optional[int] = ..., path_reason: _Optional[str] = ..., kernels: _Optional[_Iterable[str]] = ..., sites: _Optional[_Iterable[str]] = ..., operators: _Optional[_Iterable[str]] = ..., readouts: _Optional[_Iterable[str]] = ..., cache: _Optional[_Union[CacheInfo, _Mapping]] = ..., site_widths: _Optional[_Mapping[str, int]] = ..., heads: _Optional[int] = ..., saes: _Optional[_Iterable[str]] = ..., architecture: _Optional[str] = ..., adds_bos: bool = ..., saes_with_bos: _Optional[_Iterable[str]] = ..., pad_tokens: _Optional[_Iterable[int]] = ..., kernels_reason: _Optional[str] = ..., weights_dtype: _Optional[str] = ..., sae_features: _Optional[_Mapping[str, int]] = ..., kv_heads: _Optional[int] = ..., has_chat_template: bool = ..., layer_widths: _Optional[_Mapping[str, LayerWidths]] = ..., attention_layers: _Optional[_Iterable[int]] = ...) -> None: ...

class LayerWidths(_message.Message):
    __slots__ = ("widths",)
    WIDTHS_FIELD_NUMBER: _ClassVar[int]
    widths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, widths: _Optional[_Iterable[int]] = ...) -> None: ...

class CacheInfo(_message.Message):
    __slots__ = ("kv_cache_bytes", "prefix_cache_bytes", "used_bytes", "queried_tokens", "hit_tokens")
    KV_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUERIED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    kv_cache_bytes: int
    prefix_cache_bytes: int
    used_bytes: int
    queried_tokens: int
    hit_tokens: int
    def __init__(self, kv_cache_bytes: _Optional[int] = ..., prefix_cache_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., queried_tokens: _Optional[int] = ..., hit_tokens: _Optional[int] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("prompt_tokens", "steers_per_layer", "sweep_grid", "vector_bytes", "prompts", "choices", "capture_bytes", "dump_prompts", "queued_calls", "result_bytes", "streams", "stop_strings", "patch_bytes")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEERS_PER_LAYER_FIELD_NUMBER: _ClassVar[int]
    SWEEP_GRID_FIELD_NUMBER: _ClassVar[int]
    VECTOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DUMP_PROMPTS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_CALLS_FIELD_NUMBER: _ClassVar[int]
    RESULT_BYTES_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    PATCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    steers_per_layer: int
    sweep_grid: int
    vector_bytes: int
    prompts: int
    choices: int
    capture_bytes: int
    dump_prompts: int
    queued_calls: int
    result_bytes: int
    streams: int
    stop_strings: int
    patch_bytes: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., steers_per_layer: _Optional[int] = ..., sweep_grid: _Optional[int] = ..., vector_bytes: _Optional[int] = ..., prompts: _Optional[int] = ..., choices: _Optional[int] = ..., capture_bytes: _Optional[int] = ..., dump_prompts: _Optional[int] = ..., queued_calls: _Optional[int] = ..., result_bytes: _Optional[int] = ..., streams: _Optional[int] = ..., stop_strings: _Optional[int] = ..., patch_bytes: _Optional[int] = ...) -> None: ...

class VectorInfo(_message.Message):
    __slots__ = ("name", "layers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    layers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., layers: _Optional[_Iterable[int]] = ...) -> None: ...

class PutVectorsRequest(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    def __init__(self, chunk: _Optional[bytes] = ...) -> None: ...

class PutVectorsResponse(_message.Message):
    __slots__ = ("vector_set",)
    VECTOR_SET_FIELD_NUMBER: _ClassVar[int]
    vector_set: str
    def __init__(self, vector_set: _Optional[str] = ...) -> None: ...

class TokenizeRequest(_message.Message):
    __slots__ = ("prompts", "choices", "window", "pieces", "first_row", "template_options", "bos")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    choices: _containers.RepeatedScalarFieldContainer[str]
    window: int
    pieces: bool
    first_row: int
    template_options: str
    bos: bool
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., choices: _Optional[_Iterable[str]] = ..., window: _Optional[int] = ..., pieces: bool = ..., first_row: _Optional[int] = ..., template_options: _Optional[str] = ..., bos: bool = ...) -> None: ...

class TokenizeResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Tokens]
    def __init__(self, results: _Optional[_Iterable[_Union[Tokens, _Mapping]]] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("count", "choice_tokens", "token_ids", "pieces", "too_long", "spans", "source", "encoding", "piece_bytes")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    CHOICE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    TOO_LONG_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    count: int
    choice_tokens: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    pieces: _containers.RepeatedScalarFieldContainer[str]
    too_long: bool
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    source: Tokens
    encoding: Encoding
    piece_bytes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, count: _Optional[int] = ..., choice_tokens: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., pieces: _Optional[_Iterable[str]] = ..., too_long: bool = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., source: _Optional[_Union[Tokens, _Mapping]] = ..., encoding: _Optional[_Union[Encoding, _Mapping]] = ..., piece_bytes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("prompts", "choices", "values", "steers", "vector_sets", "first_row", "template_options", "bos")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    STEERS_FIELD_NUMBER: _ClassVar[int]
    VECTOR_SETS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    choices: _containers.RepeatedScalarFieldContainer[str]
    values: _containers.RepeatedScalarFieldContainer[float]
    steers: _containers.RepeatedCompositeFieldContainer[Steer]
    vector_sets: _containers.RepeatedScalarFieldContainer[str]
    first_row: int
    template_options: str
    bos: bool
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., choices: _Optional[_Iterable[str]] = ..., values: _Optional[_Iterable[float]] = ..., steers: _Optional[_Iterable[_Union[Steer, _Mapping]]] = ..., vector_sets: _Optional[_Iterable[str]] = ..., first_row: _Optional[int] = ..., template_options: _Optional[str] = ..., bos: bool = ...) -> None: ...

class ScoreResponse(_message.Message):
    __slots__ = ("results", "usage", "warning", "dtype")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[ScoreResult]
    usage: Usage
    warning: str
    dtype: str
    def __init__(self, results: _Optional[_Iterable[_Union[ScoreResult, _Mapping]]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., warning: _Optional[str] = ..., dtype: _Optional[str] = ...) -> None: ...

class ScoreResult(_message.Message):
    __slots__ = ("id", "probs", "logprobs", "mass", "expected", "context_tokens")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROBS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MASS_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: str
    probs: _containers.RepeatedScalarFieldContainer[float]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    mass: float
    expected: float
    context_tokens: int
    def __init__(self, id: _Optional[str] = ..., probs: _Optional[_Iterable[float]] = ..., logprobs: _Optional[_Iterable[float]] = ..., mass: _Optional[float] = ..., expected: _Optional[float] = ..., context_tokens: _Optional[int] = ...) -> None: ...

class SweepRequest(_message.Message):
    __slots__ = ("prompts", "choices", "values", "vectors", "layers", "alphas", "op", "scale", "positions", "logprobs", "vector_sets", "first_row", "no_logprobs", "template_options", "site", "heads", "cases", "background", "bos", "sae", "features")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ALPHAS_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    VECTOR_SETS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    NO_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    SAE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    choices: _containers.RepeatedScalarFieldContainer[str]
    values: _containers.RepeatedScalarFieldContainer[float]
    vectors: _containers.RepeatedScalarFieldContainer[str]
    layers: _containers.RepeatedScalarFieldContainer[int]
    alphas: _containers.RepeatedScalarFieldContainer[float]
    op: str
    scale: str
    positions: str
    logprobs: bool
    vector_sets: _containers.RepeatedScalarFieldContainer[str]
    first_row: int
    no_logprobs: bool
    template_options: str
    site: str
    heads: _containers.RepeatedScalarFieldContainer[int]
    cases: _containers.RepeatedCompositeFieldContainer[Case]
    background: _containers.RepeatedCompositeFieldContainer[Steer]
    bos: bool
    sae: str
    features: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., choices: _Optional[_Iterable[str]] = ..., values: _Optional[_Iterable[float]] = ..., vectors: _Optional[_Iterable[str]] = ..., layers: _Optional[_Iterable[int]] = ..., alphas: _Optional[_Iterable[float]] = ..., op: _Optional[str] = ..., scale: _Optional[str] = ..., positions: _Optional[str] = ..., logprobs: bool = ..., vector_sets: _Optional[_Iterable[str]] = ..., first_row: _Optional[int] = ..., no_logprobs: bool = ..., template_options: _Optional[str] = ..., site: _Optional[str] = ..., heads: _Optional[_Iterable[int]] = ..., cases: _Optional[_Iterable[_Union[Case, _Mapping]]] = ..., background: _Optional[_Iterable[_Union[Steer, _Mapping]]] = ..., bos: bool = ..., sae: _Optional[str] = ..., features: _Optional[_Iterable[int]] = ...) -> None: ...

class SweepResponse(_message.Message):
    __slots__ = ("arrow", "usage", "warning", "prompts_done")
    ARROW_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_DONE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    usage: Usage
    warning: str
    prompts_done: int
    def __init__(self, arrow: _Optional[bytes] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., warning: _Optional[str] = ..., prompts_done: _Optional[int] = ...) -> None: ...

class LossRequest(_message.Message):
    __slots__ = ("prompts", "on", "per_token", "vectors", "layers", "alphas", "op", "scale", "positions", "site", "heads", "cases", "background", "vector_sets", "first_row", "template_options", "bos", "window", "sae", "features")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    ON_FIELD_NUMBER: _ClassVar[int]
    PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ALPHAS_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    VECTOR_SETS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    SAE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    on: str
    per_token: bool
    vectors: _containers.RepeatedScalarFieldContainer[str]
    layers: _containers.RepeatedScalarFieldContainer[int]
    alphas: _containers.RepeatedScalarFieldContainer[float]
    op: str
    scale: str
    positions: str
    site: str
    heads: _containers.RepeatedScalarFieldContainer[int]
    cases: _containers.RepeatedCompositeFieldContainer[Case]
    background: _containers.RepeatedCompositeFieldContainer[Steer]
    vector_sets: _containers.RepeatedScalarFieldContainer[str]
    first_row: int
    template_options: str
    bos: bool
    window: int
    sae: str
    features: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., on: _Optional[str] = ..., per_token: bool = ..., vectors: _Optional[_Iterable[str]] = ..., layers: _Optional[_Iterable[int]] = ..., alphas: _Optional[_Iterable[float]] = ..., op: _Optional[str] = ..., scale: _Optional[str] = ..., positions: _Optional[str] = ..., site: _Optional[str] = ..., heads: _Optional[_Iterable[int]] = ..., cases: _Optional[_Iterable[_Union[Case, _Mapping]]] = ..., background: _Optional[_Iterable[_Union[Steer, _Mapping]]] = ..., vector_sets: _Optional[_Iterable[str]] = ..., first_row: _Optional[int] = ..., template_options: _Optional[str] = ..., bos: bool = ..., window: _Optional[int] = ..., sae: _Optional[str] = ..., features: _Optional[_Iterable[int]] = ...) -> None: ...

class LossResponse(_message.Message):
    __slots__ = ("arrow", "usage", "warning", "prompts_done")
    ARROW_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_DONE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    usage: Usage
    warning: str
    prompts_done: int
    def __init__(self, arrow: _Optional[bytes] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., warning: _Optional[str] = ..., prompts_done: _Optional[int] = ...) -> None: ...

class PatchRequest(_message.Message):
    __slots__ = ("prompts", "choices", "values", "site", "by", "layers", "heads", "positions", "steers", "vector_sets", "first_row", "template_options", "bos", "method", "cells", "points")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    STEERS_FIELD_NUMBER: _ClassVar[int]
    VECTOR_SETS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    CELLS_FIELD_NUMBER: _ClassVar[int]
    POINTS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    choices: _containers.RepeatedScalarFieldContainer[str]
    values: _containers.RepeatedScalarFieldContainer[float]
    site: str
    by: _containers.RepeatedScalarFieldContainer[str]
    layers: _containers.RepeatedScalarFieldContainer[int]
    heads: _containers.RepeatedScalarFieldContainer[int]
    positions: str
    steers: _containers.RepeatedCompositeFieldContainer[Steer]
    vector_sets: _containers.RepeatedScalarFieldContainer[str]
    first_row: int
    template_options: str
    bos: bool
    method: str
    cells: _containers.RepeatedCompositeFieldContainer[HeadSet]
    points: _containers.RepeatedCompositeFieldContainer[GridPoint]
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., choices: _Optional[_Iterable[str]] = ..., values: _Optional[_Iterable[float]] = ..., site: _Optional[str] = ..., by: _Optional[_Iterable[str]] = ..., layers: _Optional[_Iterable[int]] = ..., heads: _Optional[_Iterable[int]] = ..., positions: _Optional[str] = ..., steers: _Optional[_Iterable[_Union[Steer, _Mapping]]] = ..., vector_sets: _Optional[_Iterable[str]] = ..., first_row: _Optional[int] = ..., template_options: _Optional[str] = ..., bos: bool = ..., method: _Optional[str] = ..., cells: _Optional[_Iterable[_Union[HeadSet, _Mapping]]] = ..., points: _Optional[_Iterable[_Union[GridPoint, _Mapping]]] = ...) -> None: ...

class Head(_message.Message):
    __slots__ = ("layer", "head")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    layer: int
    head: int
    def __init__(self, layer: _Optional[int] = ..., head: _Optional[int] = ...) -> None: ...

class HeadSet(_message.Message):
    __slots__ = ("name", "heads")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    name: str
    heads: _containers.RepeatedCompositeFieldContainer[Head]
    def __init__(self, name: _Optional[str] = ..., heads: _Optional[_Iterable[_Union[Head, _Mapping]]] = ...) -> None: ...

class GridPoint(_message.Message):
    __slots__ = ("cell", "layer", "head", "neuron", "position", "span")
    CELL_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    NEURON_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    cell: str
    layer: int
    head: int
    neuron: int
    position: int
    span: str
    def __init__(self, cell: _Optional[str] = ..., layer: _Optional[int] = ..., head: _Optional[int] = ..., neuron: _Optional[int] = ..., position: _Optional[int] = ..., span: _Optional[str] = ...) -> None: ...

class PatchResponse(_message.Message):
    __slots__ = ("arrow", "usage", "warning", "prompts_done")
    ARROW_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_DONE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    usage: Usage
    warning: str
    prompts_done: int
    def __init__(self, arrow: _Optional[bytes] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., warning: _Optional[str] = ..., prompts_done: _Optional[int] = ...) -> None: ...

class AttentionRequest(_message.Message):
    __slots__ = ("prompts", "layers", "heads", "positions", "keys", "steers", "vector_sets", "first_row", "template_options", "bos")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    STEERS_FIELD_NUMBER: _ClassVar[int]
    VECTOR_SETS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    layers: _containers.RepeatedScalarFieldContainer[int]
    heads: _containers.RepeatedScalarFieldContainer[int]
    positions: str
    keys: str
    steers: _containers.RepeatedCompositeFieldContainer[Steer]
    vector_sets: _containers.RepeatedScalarFieldContainer[str]
    first_row: int
    template_options: str
    bos: bool
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., layers: _Optional[_Iterable[int]] = ..., heads: _Optional[_Iterable[int]] = ..., positions: _Optional[str] = ..., keys: _Optional[str] = ..., steers: _Optional[_Iterable[_Union[Steer, _Mapping]]] = ..., vector_sets: _Optional[_Iterable[str]] = ..., first_row: _Optional[int] = ..., template_options: _Optional[str] = ..., bos: bool = ...) -> None: ...

class AttentionResponse(_message.Message):
    __slots__ = ("arrow", "usage", "warning", "prompts_done")
    ARROW_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_DONE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    usage: Usage
    warning: str
    prompts_done: int
    def __init__(self, arrow: _Optional[bytes] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., warning: _Optional[str] = ..., prompts_done: _Optional[int] = ...) -> None: ...

class LogitAttributionRequest(_message.Message):
    __slots__ = ("prompts", "choices", "steers", "vector_sets", "first_row", "template_options", "bos")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    STEERS_FIELD_NUMBER: _ClassVar[int]
    VECTOR_SETS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    choices: _containers.RepeatedScalarFieldContainer[str]
    steers: _containers.RepeatedCompositeFieldContainer[Steer]
    vector_sets: _containers.RepeatedScalarFieldContainer[str]
    first_row: int
    template_options: str
    bos: bool
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., choices: _Optional[_Iterable[str]] = ..., steers: _Optional[_Iterable[_Union[Steer, _Mapping]]] = ..., vector_sets: _Optional[_Iterable[str]] = ..., first_row: _Optional[int] = ..., template_options: _Optional[str] = ..., bos: bool = ...) -> None: ...

class LogitAttributionResponse(_message.Message):
    __slots__ = ("arrow", "usage", "warning", "prompts_done")
    ARROW_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_DONE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    usage: Usage
    warning: str
    prompts_done: int
    def __init__(self, arrow: _Optional[bytes] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., warning: _Optional[str] = ..., prompts_done: _Optional[int] = ...) -> None: ...

class ScoreEdgesRequest(_message.Message):
    __slots__ = ("prompts", "choices", "values", "method", "first_row", "template_options", "bos")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    choices: _containers.RepeatedScalarFieldContainer[str]
    values: _containers.RepeatedScalarFieldContainer[float]
    method: str
    first_row: int
    template_options: str
    bos: bool
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., choices: _Optional[_Iterable[str]] = ..., values: _Optional[_Iterable[float]] = ..., method: _Optional[str] = ..., first_row: _Optional[int] = ..., template_options: _Optional[str] = ..., bos: bool = ...) -> None: ...

class ScoreEdgesResponse(_message.Message):
    __slots__ = ("arrow", "usage", "warning", "prompts_done")
    ARROW_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_DONE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    usage: Usage
    warning: str
    prompts_done: int
    def __init__(self, arrow: _Optional[bytes] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., warning: _Optional[str] = ..., prompts_done: _Optional[int] = ...) -> None: ...

class Edge(_message.Message):
    __slots__ = ("source", "target", "input")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    source: str
    target: str
    input: str
    def __init__(self, source: _Optional[str] = ..., target: _Optional[str] = ..., input: _Optional[str] = ...) -> None: ...

class FaithfulnessRequest(_message.Message):
    __slots__ = ("prompts", "choices", "values", "edges", "sizes", "first_row", "template_options", "bos")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    choices: _containers.RepeatedScalarFieldContainer[str]
    values: _containers.RepeatedScalarFieldContainer[float]
    edges: _containers.RepeatedCompositeFieldContainer[Edge]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    first_row: int
    template_options: str
    bos: bool
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., choices: _Optional[_Iterable[str]] = ..., values: _Optional[_Iterable[float]] = ..., edges: _Optional[_Iterable[_Union[Edge, _Mapping]]] = ..., sizes: _Optional[_Iterable[int]] = ..., first_row: _Optional[int] = ..., template_options: _Optional[str] = ..., bos: bool = ...) -> None: ...

class FaithfulnessResponse(_message.Message):
    __slots__ = ("arrow", "usage", "warning", "prompts_done")
    ARROW_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_DONE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    usage: Usage
    warning: str
    prompts_done: int
    def __init__(self, arrow: _Optional[bytes] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., warning: _Optional[str] = ..., prompts_done: _Optional[int] = ...) -> None: ...

class LensRequest(_message.Message):
    __slots__ = ("vectors", "layers", "tokens", "vector_sets")
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    VECTOR_SETS_FIELD_NUMBER: _ClassVar[int]
    vectors: _containers.RepeatedScalarFieldContainer[str]
    layers: _containers.RepeatedScalarFieldContainer[int]
    tokens: int
    vector_sets: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, vectors: _Optional[_Iterable[str]] = ..., layers: _Optional[_Iterable[int]] = ..., tokens: _Optional[int] = ..., vector_sets: _Optional[_Iterable[str]] = ...) -> None: ...

class LensResponse(_message.Message):
    __slots__ = ("arrow", "usage", "warning", "prompts_done")
    ARROW_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_DONE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    usage: Usage
    warning: str
    prompts_done: int
    def __init__(self, arrow: _Optional[bytes] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., warning: _Optional[str] = ..., prompts_done: _Optional[int] = ...) -> None: ...

class CaptureRequest(_message.Message):
    __slots__ = ("prompts", "layers", "positions", "pool", "steers", "project", "choices", "values", "window", "vector_sets", "first_row", "template_options", "site", "heads", "lens", "encode", "bos")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    STEERS_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    VECTOR_SETS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    LENS_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    layers: _containers.RepeatedScalarFieldContainer[int]
    positions: str
    pool: str
    steers: _containers.RepeatedCompositeFieldContainer[Steer]
    project: _containers.RepeatedScalarFieldContainer[str]
    choices: _containers.RepeatedScalarFieldContainer[str]
    values: _containers.RepeatedScalarFieldContainer[float]
    window: int
    vector_sets: _containers.RepeatedScalarFieldContainer[str]
    first_row: int
    template_options: str
    site: str
    heads: _containers.RepeatedScalarFieldContainer[int]
    lens: int
    encode: str
    bos: bool
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., layers: _Optional[_Iterable[int]] = ..., positions: _Optional[str] = ..., pool: _Optional[str] = ..., steers: _Optional[_Iterable[_Union[Steer, _Mapping]]] = ..., project: _Optional[_Iterable[str]] = ..., choices: _Optional[_Iterable[str]] = ..., values: _Optional[_Iterable[float]] = ..., window: _Optional[int] = ..., vector_sets: _Optional[_Iterable[str]] = ..., first_row: _Optional[int] = ..., template_options: _Optional[str] = ..., site: _Optional[str] = ..., heads: _Optional[_Iterable[int]] = ..., lens: _Optional[int] = ..., encode: _Optional[str] = ..., bos: bool = ...) -> None: ...

class CaptureResponse(_message.Message):
    __slots__ = ("arrow", "scores", "usage", "warning", "prompts_done")
    ARROW_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_DONE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    scores: bytes
    usage: Usage
    warning: str
    prompts_done: int
    def __init__(self, arrow: _Optional[bytes] = ..., scores: _Optional[bytes] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., warning: _Optional[str] = ..., prompts_done: _Optional[int] = ...) -> None: ...

class DumpRequest(_message.Message):
    __slots__ = ("header", "prompts")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    header: DumpHeader
    prompts: DumpPrompts
    def __init__(self, header: _Optional[_Union[DumpHeader, _Mapping]] = ..., prompts: _Optional[_Union[DumpPrompts, _Mapping]] = ...) -> None: ...

class DumpHeader(_message.Message):
    __slots__ = ("name", "capture", "rows", "input_hash", "skipped")
    class SkippedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    INPUT_HASH_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    name: str
    capture: CaptureRequest
    rows: int
    input_hash: str
    skipped: _containers.ScalarMap[int, str]
    def __init__(self, name: _Optional[str] = ..., capture: _Optional[_Union[CaptureRequest, _Mapping]] = ..., rows: _Optional[int] = ..., input_hash: _Optional[str] = ..., skipped: _Optional[_Mapping[int, str]] = ...) -> None: ...

class DumpPrompts(_message.Message):
    __slots__ = ("prompts", "labels")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    labels: bytes
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., labels: _Optional[bytes] = ...) -> None: ...

class DumpResponse(_message.Message):
    __slots__ = ("prompts_done", "complete", "usage", "ready")
    PROMPTS_DONE_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    prompts_done: int
    complete: bool
    usage: Usage
    ready: bool
    def __init__(self, prompts_done: _Optional[int] = ..., complete: bool = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., ready: bool = ...) -> None: ...

class Monitor(_message.Message):
    __slots__ = ("vector", "layer", "above", "below", "site", "heads", "sae", "feature")
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    ABOVE_FIELD_NUMBER: _ClassVar[int]
    BELOW_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    SAE_FIELD_NUMBER: _ClassVar[int]
    FEATURE_FIELD_NUMBER: _ClassVar[int]
    vector: str
    layer: int
    above: float
    below: float
    site: str
    heads: _containers.RepeatedScalarFieldContainer[int]
    sae: str
    feature: int
    def __init__(self, vector: _Optional[str] = ..., layer: _Optional[int] = ..., above: _Optional[float] = ..., below: _Optional[float] = ..., site: _Optional[str] = ..., heads: _Optional[_Iterable[int]] = ..., sae: _Optional[str] = ..., feature: _Optional[int] = ...) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("prompt", "steers", "monitors", "vector_sets", "max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "logprobs", "ignore_eos", "template_options", "n", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "bos", "hold_back")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    STEERS_FIELD_NUMBER: _ClassVar[int]
    MONITORS_FIELD_NUMBER: _ClassVar[int]
    VECTOR_SETS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    HOLD_BACK_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    steers: _containers.RepeatedCompositeFieldContainer[Steer]
    monitors: _containers.RepeatedCompositeFieldContainer[Monitor]
    vector_sets: _containers.RepeatedScalarFieldContainer[str]
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    logprobs: int
    ignore_eos: bool
    template_options: str
    n: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    bos: bool
    hold_back: bool
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., steers: _Optional[_Iterable[_Union[Steer, _Mapping]]] = ..., monitors: _Optional[_Iterable[_Union[Monitor, _Mapping]]] = ..., vector_sets: _Optional[_Iterable[str]] = ..., max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., logprobs: _Optional[int] = ..., ignore_eos: bool = ..., template_options: _Optional[str] = ..., n: _Optional[int] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., bos: bool = ..., hold_back: bool = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("token_id", "text", "readings", "steers", "logprob", "top_logprobs", "finish_reason", "monitor", "usage", "sample", "earlier_tokens")
    class TopLogprobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    READINGS_FIELD_NUMBER: _ClassVar[int]
    STEERS_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    MONITOR_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    EARLIER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    text: str
    readings: _containers.RepeatedScalarFieldContainer[float]
    steers: _containers.RepeatedScalarFieldContainer[int]
    logprob: float
    top_logprobs: _containers.ScalarMap[int, float]
    finish_reason: str
    monitor: int
    usage: Usage
    sample: int
    earlier_tokens: _containers.RepeatedCompositeFieldContainer[GenerateResponse]
    def __init__(self, token_id: _Optional[int] = ..., text: _Optional[str] = ..., readings: _Optional[_Iterable[float]] = ..., steers: _Optional[_Iterable[int]] = ..., logprob: _Optional[float] = ..., top_logprobs: _Optional[_Mapping[int, float]] = ..., finish_reason: _Optional[str] = ..., monitor: _Optional[int] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., sample: _Optional[int] = ..., earlier_tokens: _Optional[_Iterable[_Union[GenerateResponse, _Mapping]]] = ...) -> None: ...

class TrainRequest(_message.Message):
    __slots__ = ("prompts", "unwanted", "layers", "positions", "steps", "learning_rate", "batch_size", "held_out", "seed", "template_options", "bos")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    UNWANTED_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    HELD_OUT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    unwanted: _containers.RepeatedCompositeFieldContainer[Prompt]
    layers: _containers.RepeatedScalarFieldContainer[int]
    positions: str
    steps: int
    learning_rate: float
    batch_size: int
    held_out: float
    seed: int
    template_options: str
    bos: bool
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., unwanted: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., layers: _Optional[_Iterable[int]] = ..., positions: _Optional[str] = ..., steps: _Optional[int] = ..., learning_rate: _Optional[float] = ..., batch_size: _Optional[int] = ..., held_out: _Optional[float] = ..., seed: _Optional[int] = ..., template_options: _Optional[str] = ..., bos: bool = ...) -> None: ...

class TrainResponse(_message.Message):
    __slots__ = ("step", "row", "usage")
    STEP_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    step: TrainStep
    row: TrainedRow
    usage: Usage
    def __init__(self, step: _Optional[_Union[TrainStep, _Mapping]] = ..., row: _Optional[_Union[TrainedRow, _Mapping]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ...) -> None: ...

class TrainStep(_message.Message):
    __slots__ = ("step", "loss", "held_out_loss", "held_out")
    STEP_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    HELD_OUT_LOSS_FIELD_NUMBER: _ClassVar[int]
    HELD_OUT_FIELD_NUMBER: _ClassVar[int]
    step: int
    loss: float
    held_out_loss: float
    held_out: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, step: _Optional[int] = ..., loss: _Optional[float] = ..., held_out_loss: _Optional[float] = ..., held_out: _Optional[_Iterable[int]] = ...) -> None: ...

class TrainedRow(_message.Message):
    __slots__ = ("layer", "values", "kept_step")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    KEPT_STEP_FIELD_NUMBER: _ClassVar[int]
    layer: int
    values: _containers.RepeatedScalarFieldContainer[float]
    kept_step: int
    def __init__(self, layer: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ..., kept_step: _Optional[int] = ...) -> None: ...

class EntailRequest(_message.Message):
    __slots__ = ("texts", "hypotheses")
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    HYPOTHESES_FIELD_NUMBER: _ClassVar[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    hypotheses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, texts: _Optional[_Iterable[str]] = ..., hypotheses: _Optional[_Iterable[str]] = ...) -> None: ...

class EntailResponse(_message.Message):
    __slots__ = ("probs", "model", "revision")
    PROBS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    probs: _containers.RepeatedScalarFieldContainer[float]
    model: str
    revision: str
    def __init__(self, probs: _Optional[_Iterable[float]] = ..., model: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...
