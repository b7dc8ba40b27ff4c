"""Conversion between protobuf messages and our own types, for the SDK and the server alike."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from steerline.records import Info
from steerline.v1 import steerline_pb2 as pb
from steerline_data.cases import Cases
from steerline_data.errors import SteerlineError, error_context
from steerline_data.generating import Monitor, Sampling, Token
from steerline_data.prompt import Message, Prompt, is_plain
from steerline_data.specs import CaptureSpec, LossSpec, PatchSpec, SweepSpec
from steerline_data.steer import Steer

MESSAGE_BYTES = 4_000_000  # leaves room for the small fields under gRPC's default of 4 MiB
VECTOR_SET_NOT_FOUND, SERVER_BUSY = "VECTOR_SET_NOT_FOUND", "SERVER_BUSY"  # reasons in a status
FINGERPRINT = "steerline-fingerprint"  # a key in a call's metadata


def steers_from_wire(messages: Sequence[pb.Steer]) -> list[Steer]:
    steers = []
    for index, message in enumerate(messages):
        with error_context(f"steer {index}"):
            fields = _set_fields(message)
            if "when" in fields:
                fields["when"] = _set_fields(message.when)
            if "subspace" in fields:
                if "vector" in fields:
                    raise SteerlineError("give either vector or subspace")
                fields["vector"] = list(fields.pop("subspace"))
            steers.append(Steer(**fields))
    return steers


def prompt_to_wire(prompt: Prompt, layers: int) -> pb.Prompt:
    try:
        return pb.Prompt(
            id=prompt.id,
            text=prompt.text,
            token_ids=prompt.token_ids,
            messages=map(_message_to_wire, prompt.messages),
            prefill=prompt.prefill,
            choices=prompt.choice_texts,
            choice_ids=[pb.TokenIds(ids=ids) for ids in prompt.choice_ids],
            values=prompt.values,
            steers=[steer.describe(layers) for steer in prompt.steers],
            spans=[
                pb.Span(name=name, text=span)
                if isinstance(span, str)
                else pb.Span(name=name, start=span[0], stop=span[1])
                for name, span in prompt.spans.items()
            ],
            source=prompt_to_wire(prompt.source, layers) if prompt.source else None,
        )
    except UnicodeError as error:
        raise SteerlineError(f"it is not valid Unicode ({error})") from None


def prompt_from_wire(message: pb.Prompt) -> Prompt:
    messages = []
    for index, turn in enumerate(message.messages):
        with error_context(f"message {index}"):
            messages.append(_message_from_wire(turn))
    fields = _set_fields(message)
    fields.update(messages=messages, steers=steers_from_wire(message.steers))
    if "choice_ids" in fields:
        if message.choices:
            raise SteerlineError("give either choices or choice_ids")
        fields["choices"] = [list(choice.ids) for choice in fields.pop("choice_ids")]
    if message.spans:
        fields["spans"] = {span.name: span.text or (span.start, span.stop) for span in message.spans}
        if len(fields["spans"]) < len(message.spans) or any(span.text and span.stop for span in message.spans):
            raise SteerlineError("each span needs a name of its own, and either a text or a start and a stop")
    if "source" in fields:
        with error_context("its source"):
            fields["source"] = prompt_from_wire(message.source)
    return Prompt(**fields)


def _message_to_wire(message: Message) -> pb.ChatMessage:
    if is_plain(message):
        return pb.ChatMessage(**message)
    return pb.ChatMessage(json=json.dumps(message, ensure_ascii=False))


def _message_from_wire(turn: pb.ChatMessage) -> Message:
    if not turn.json:
        return {"role": turn.role, "content": turn.content}
    if turn.role or turn.content:
        raise SteerlineError("json holds the whole message; leave role and content unset beside it")
    return object_from_wire(turn.json, "json")


def object_from_wire(text: str, name: str) -> dict[str, Any]:
    """A field that holds a JSON object. An empty field is an empty object."""
    try:
        found = json.loads(text or "{}")
        json.dumps(found, ensure_ascii=False).encode()  # an escape can spell half of a surrogate pair
    except (ValueError, RecursionError) as error:
        raise SteerlineError(f"{name} is not valid JSON ({error})") from None
    if not isinstance(found, dict):
        raise SteerlineError(f"{name} must be a JSON object, not {text:.60}")
    return found


def reading_from_wire(message: pb.CaptureRequest) -> CaptureSpec:
    states = ("layers", "positions", "pool", "project", "window", "site", "heads", "lens", "encode")
    return CaptureSpec(**_set_fields(message, *states))


def sweep_from_wire(message: pb.SweepRequest) -> SweepSpec:
    if message.logprobs and message.no_logprobs:
        raise SteerlineError("give either logprobs or no_logprobs")
    return SweepSpec(_cases_from_wire(message), logprobs=not message.no_logprobs)


def loss_from_wire(message: pb.LossRequest) -> LossSpec:
    return LossSpec(_cases_from_wire(message), **_set_fields(message, "on", "per_token", "window"))


def patch_from_wire(message: pb.PatchRequest) -> PatchSpec:
    return PatchSpec(by=list(message.by), **_set_fields(message, "site", "layers", "heads", "positions"))


def _cases_from_wire(message: pb.SweepRequest | pb.LossRequest) -> Cases:
    named: dict[str, list[Steer]] = {}
    for case in message.cases:
        with error_context(f"case {case.name!r}"):
            if case.name in named:
                raise SteerlineError("an earlier case has the same name")
            named[case.name] = steers_from_wire(case.steers)
    with error_context("background"):
        background = steers_from_wire(message.background)
    grid = _set_fields(message, "vectors", "alphas", "layers", "op", "scale", "positions", "site", "heads")
    return Cases(**grid, named=named or None, background=background)


def sampling_from_wire(message: pb.GenerateRequest) -> Sampling:
    return Sampling(**{name: value for name, value in _set_fields(message).items() if name in vars(Sampling())})


def monitors_from_wire(messages: Sequence[pb.Monitor]) -> list[Monitor]:
    monitors = []
    for index, message in enumerate(messages):
        with error_context(f"monitor {index}"):
            monitors.append(Monitor(**{"vector": "", "layer": None, **_set_fields(message)}))
    return monitors


def token_from_wire(message: pb.GenerateResponse) -> Token:
    fields = _set_fields(message)
    fields.pop("usage", None)
    top = dict(sorted(message.top_logprobs.items(), key=lambda pair: -pair[1]))
    fields.update(readings=list(message.readings), steers=list(message.steers), top_logprobs=top)
    return Token(**fields)


def info_from_wire(message: pb.InfoResponse) -> Info:
    plain = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    vectors = {vector.name: list(vector.layers) for vector in message.vectors}
    plain.update(limits=_set_fields(message.limits), vectors=vectors)
    plain.update(
        {name: list(plain[name]) for name in ("kernels", "sites", "operators", "readouts", "saes", "saes_with_bos")}
    )
    plain["pad_tokens"] = list(message.pad_tokens)
    plain["site_widths"] = {site: message.site_widths[site] for site in message.sites}
    plain["cache"] = {field.name: getattr(message.cache, field.name) for field in pb.CacheInfo.DESCRIPTOR.fields}
    return Info(**plain)


def table_to_wire(table: pa.Table) -> Iterator[bytes]:
    """The table as Arrow IPC streams that each fit a message."""
    step = max(1, int(0.9 * MESSAGE_BYTES * len(table) / max(table.nbytes, 1)))
    for start in range(0, len(table), step):
        part = table.slice(start, step)
        data = table_bytes(part)
        if len(data) <= MESSAGE_BYTES:
            yield data
        elif len(part) == 1:
            raise SteerlineError(f"one row of the result takes {len(data)} bytes, more than a message holds")
        else:
            yield from table_to_wire(part.slice(0, len(part) // 2))
            yield from table_to_wire(part.slice(len(part) // 2))


def table_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def table_from_wire(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def _set_fields(message: Any, *names: str) -> dict[str, Any]:
    """Of those named, if any. Leaves out what is unset, so that our types' own defaults apply."""
    return {field.name: value for field, value in message.ListFields() if not names or field.name in names}
