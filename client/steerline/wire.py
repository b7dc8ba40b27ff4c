"""Conversion between protobuf messages and our own types, for the SDK and the server alike.

A spec's request is made in `runner/messages.py`, and read in the server's `transport/grpc/specs.py`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa
from google.protobuf.message import Message as ProtoMessage
from pydantic import JsonValue

from steerline.records import Info
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError, error_context
from steerline_data.generating import Token
from steerline_data.prompt import Choice, Message, Prompt, Span, is_plain
from steerline_data.steer import Steer

M = TypeVar("M", bound=ProtoMessage)
MESSAGE_BYTES = 4_000_000  # leaves room for the small fields under gRPC's default of 4 MiB
_TABLE_SHARE = 0.9  # of a message, for a table's own bytes; Arrow's framing comes on top
# The reasons that a status may give.
VECTOR_SET_NOT_FOUND = "VECTOR_SET_NOT_FOUND"
SERVER_BUSY = "SERVER_BUSY"
NOT_LEARNED = "NOT_LEARNED"
FINGERPRINT = "steerline-fingerprint"  # a key in a call's metadata


def message_of(kind: type[M], fields: Mapping[str, object]) -> M:
    """Returns a message from its fields by name, as a spec or a steer describes them. Protobuf checks their types."""
    return kind(**fields)


def set_fields(message: ProtoMessage, *names: str) -> dict[str, Any]:
    """Returns the fields that are set, or those of them that are named, so that our own defaults apply to the rest."""
    return {field.name: value for field, value in message.ListFields() if not names or field.name in names}


def steers_from_wire(messages: Sequence[pb.Steer]) -> list[Steer]:
    steers = []
    for index, message in enumerate(messages):
        with error_context(f"steer {index}"):
            steers.append(_steer_from_wire(message))
    return steers


def _steer_from_wire(message: pb.Steer) -> Steer:
    fields = set_fields(message)
    if message.HasField("when"):
        fields["when"] = set_fields(message.when)
    if message.subspace:
        if message.vector:
            raise SteerlineError("give either vector or subspace")
        fields["vector"] = list(fields.pop("subspace"))
    return Steer(**fields)


def prompt_to_wire(prompt: Prompt, layers: int) -> pb.Prompt:
    try:
        message = _without_content(prompt, layers)
        message.text = prompt.text or ""
        message.token_ids.extend(prompt.token_ids)
        message.messages.extend(map(_turn_to_wire, prompt.messages))
        message.prefill = prompt.prefill
        message.spans.extend(_span_to_wire(name, span) for name, span in prompt.spans.items())
    except UnicodeError as error:
        raise SteerlineError(f"it is not valid Unicode ({error})") from None
    if prompt.source:
        message.source.CopyFrom(prompt_to_wire(prompt.source, layers))
    return message


def encoded_prompt_to_wire(prompt: Prompt, packed: bytes, layers: int) -> pb.Prompt:
    """Returns the prompt with its tokens in place of its text. `packed` is a pb.Prompt that has only encodings."""
    message = _without_content(prompt, layers)
    message.MergeFromString(packed)
    return message


def _without_content(prompt: Prompt, layers: int) -> pb.Prompt:
    """Returns the fields that go with a prompt's text and with its encoding alike."""
    return pb.Prompt(
        id=prompt.id,
        choices=prompt.choice_texts,
        choice_ids=[pb.TokenIds(ids=ids) for ids in prompt.choice_ids],
        values=prompt.values,
        steers=[steer.describe(layers) for steer in prompt.steers],
    )


def prompt_from_wire(message: pb.Prompt) -> Prompt:
    """Reads a prompt that has text, token ids or messages."""
    turns = []
    for index, turn in enumerate(message.messages):
        with error_context(f"message {index}"):
            turns.append(_turn_from_wire(turn))
    source = None
    if message.HasField("source"):
        with error_context("its source"):
            source = prompt_from_wire(message.source)
    return Prompt(
        message.text or None,
        token_ids=list(message.token_ids),
        messages=turns,
        prefill=message.prefill,
        id=message.id if message.HasField("id") else None,
        choices=choices_from_wire(message),
        values=list(message.values),
        steers=steers_from_wire(message.steers),
        spans=_spans_from_wire(message.spans),
        source=source,
    )


def choices_from_wire(message: pb.Prompt) -> tuple[Choice, ...]:
    if not message.choice_ids:
        return tuple(message.choices)
    if message.choices:
        raise SteerlineError("give either choices or choice_ids")
    return tuple(tuple(choice.ids) for choice in message.choice_ids)


def _span_to_wire(name: str, span: Span) -> pb.Span:
    if isinstance(span, str):
        return pb.Span(name=name, text=span)
    start, stop = span
    return pb.Span(name=name, start=start, stop=stop)


def _spans_from_wire(messages: Sequence[pb.Span]) -> dict[str, Span]:
    spans: dict[str, Span] = {}
    for span in messages:
        if span.name in spans or (span.text and span.stop):
            raise SteerlineError("each span needs a name of its own, and either a text or a start and a stop")
        spans[span.name] = span.text or (span.start, span.stop)
    return spans


def _turn_to_wire(turn: Message) -> pb.ChatMessage:
    if is_plain(turn):
        return message_of(pb.ChatMessage, turn)
    return pb.ChatMessage(json=json.dumps(turn, ensure_ascii=False))


def _turn_from_wire(turn: pb.ChatMessage) -> Message:
    if not turn.json:
        return {"role": turn.role, "content": turn.content}
    if turn.role or turn.content:
        raise SteerlineError("json holds the whole message; leave role and content unset beside it")
    return object_from_wire(turn.json, "json")


def object_from_wire(text: str, name: str) -> dict[str, JsonValue]:
    """Reads a field that holds a JSON object. An empty field is an empty object."""
    try:
        parsed = json.loads(text or "{}")
        json.dumps(parsed, ensure_ascii=False).encode()  # an escape can spell half of a surrogate pair
    except (ValueError, RecursionError) as error:
        raise SteerlineError(f"{name} is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise SteerlineError(f"{name} must be a JSON object, not {text:.60}")
    return parsed


def token_from_wire(message: pb.GenerateResponse) -> Token:
    likeliest_first = sorted(message.top_logprobs, key=message.top_logprobs.__getitem__, reverse=True)
    return Token(
        token_id=message.token_id if message.HasField("token_id") else None,
        text=message.text,
        readings=list(message.readings),
        steers=list(message.steers),
        logprob=message.logprob if message.HasField("logprob") else None,
        top_logprobs={token: message.top_logprobs[token] for token in likeliest_first},
        finish_reason=message.finish_reason or None,
        monitor=message.monitor if message.HasField("monitor") else None,
        sample=message.sample,
    )


def info_from_wire(message: pb.InfoResponse) -> Info:
    return Info(
        model=message.model,
        revision=message.revision,
        architecture=message.architecture,
        layers=message.layers,
        hidden=message.hidden,
        dtype=message.dtype,
        weights_dtype=message.weights_dtype,
        engine=message.engine,
        path=message.path,
        device=message.device,
        limits=set_fields(message.limits),
        vectors={vector.name: list(vector.layers) for vector in message.vectors},
        vectors_hash=message.vectors_hash,
        fingerprint=message.fingerprint,
        results_format=message.results_format,
        path_reason=message.path_reason,
        kernels=list(message.kernels),
        kernels_reason=message.kernels_reason,
        sites=list(message.sites),
        operators=list(message.operators),
        readouts=list(message.readouts),
        site_widths={site: message.site_widths[site] for site in message.sites},
        heads=message.heads,
        kv_heads=message.kv_heads,
        saes=list(message.saes),
        saes_with_bos=list(message.saes_with_bos),
        sae_features=dict(message.sae_features),
        adds_bos=message.adds_bos,
        has_chat_template=message.has_chat_template,
        pad_tokens=list(message.pad_tokens),
        cache={field.name: 0 for field in pb.CacheInfo.DESCRIPTOR.fields} | set_fields(message.cache),
        layer_widths={site: list(layers.widths) for site, layers in sorted(message.layer_widths.items())},
        attention_layers=list(message.attention_layers),
    )


def table_to_wire(table: pa.Table) -> Iterator[bytes]:
    """Yields the table as Arrow IPC streams that each fit a message."""
    rows_that_fit = int(_TABLE_SHARE * MESSAGE_BYTES * len(table) / max(table.nbytes, 1))
    step = max(rows_that_fit, 1)
    for start in range(0, len(table), step):
        part = table.slice(start, step)
        data = table_bytes(part)
        if len(data) <= MESSAGE_BYTES:
            yield data
        elif len(part) == 1:
            raise SteerlineError(f"one row of the result takes {len(data)} bytes, more than a message holds")
        else:  # its rows are larger than the table's mean
            yield from table_to_wire(part.slice(0, len(part) // 2))
            yield from table_to_wire(part.slice(len(part) // 2))


def table_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def table_from_wire(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()
