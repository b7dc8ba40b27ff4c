"""Conversion between protobuf messages and our own types, for the SDK and the server alike."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from steerline.records import Info
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError, about
from steerline_data.generating import Monitor, Sampling, Token
from steerline_data.prompt import Prompt
from steerline_data.reading import Reading
from steerline_data.steer import Steer

MESSAGE_BYTES = 4_000_000  # leaves room for the small fields under gRPC's default of 4 MiB
VECTOR_SET_NOT_FOUND, SERVER_BUSY = "VECTOR_SET_NOT_FOUND", "SERVER_BUSY"  # reasons in a status
FINGERPRINT = "steerline-fingerprint"  # a key in a call's metadata
USAGE_FIELDS = [field.name for field in pb.Usage.DESCRIPTOR.fields]


def steers_from_wire(messages: Sequence[pb.Steer]) -> list[Steer]:
    steers = []
    for index, message in enumerate(messages):
        with about(f"steer {index}"):
            fields = _set_fields(message)
            if "when" in fields:
                fields["when"] = _set_fields(message.when)
            steers.append(Steer(**{"vector": "", "layers": (), **fields}))
    return steers


def prompt_to_wire(prompt: Prompt, layers: int) -> pb.Prompt:
    try:
        return pb.Prompt(
            id=prompt.id,
            text=prompt.text,
            token_ids=prompt.token_ids,
            messages=[pb.ChatMessage(**message) for message in prompt.messages],
            prefill=prompt.prefill,
            choices=prompt.choices,
            values=prompt.values,
            steers=[steer.describe(layers) for steer in prompt.steers],
        )
    except UnicodeError as error:
        raise SteerlineError(f"it is not valid Unicode ({error})") from None


def prompt_from_wire(message: pb.Prompt) -> Prompt:
    messages = [{"role": turn.role, "content": turn.content} for turn in message.messages]
    fields = _set_fields(message)
    fields.update(messages=messages, steers=steers_from_wire(message.steers))
    return Prompt(**fields)


def reading_from_wire(message: pb.CaptureRequest) -> Reading:
    return Reading(**{name: value for name, value in _set_fields(message).items() if name in vars(Reading())})


def sampling_from_wire(message: pb.GenerateRequest) -> Sampling:
    return Sampling(**{name: value for name, value in _set_fields(message).items() if name in vars(Sampling())})


def monitors_from_wire(messages: Sequence[pb.Monitor]) -> list[Monitor]:
    monitors = []
    for index, message in enumerate(messages):
        with about(f"monitor {index}"):
            monitors.append(Monitor(**{"vector": "", "layer": None, **_set_fields(message)}))
    return monitors


def token_from_wire(message: pb.GenerateResponse) -> Token:
    fields = _set_fields(message)
    fields.pop("usage", None)
    likeliest = dict(sorted(message.top_logprobs.items(), key=lambda pair: -pair[1]))
    fields.update(readings=list(message.readings), steers=list(message.steers), top_logprobs=likeliest)
    return Token(**fields)


def info_from_wire(message: pb.InfoResponse) -> Info:
    plain = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    vectors = {vector.name: list(vector.layers) for vector in message.vectors}
    plain.update(limits=_set_fields(message.limits), vectors=vectors)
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


def _set_fields(message: Any) -> dict[str, Any]:
    """Leaves out what is unset, so that our types' own defaults apply."""
    return {field.name: value for field, value in message.ListFields()}
