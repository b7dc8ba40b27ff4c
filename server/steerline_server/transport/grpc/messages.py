"""The server's side of the conversion: checked requests in, replies that fit a message out."""

import threading
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Any

import pyarrow as pa

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError, error_context
from steerline_data.prompt import Prompt, check_values, json_copy
from steerline_server.calls.common import Backend, Progress, Request, row_name
from steerline_server.limits import OverLimit
from steerline_server.scheduling.chunks import Usage


def refuse_unknown_fields(message: Any) -> None:
    """A newer client's field, ignored, could mean an unsteered result that looks steered."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise SteerlineError(
            f"the {message.DESCRIPTOR.name} holds a field that this server does not know; upgrade the server"
        )


def read_prompts(backend: Backend, messages: Sequence[pb.Prompt], rows: Iterable[int]) -> list[Prompt]:
    backend.limits.check("prompts", len(messages), "prompts", "send fewer at a time")
    prompts = []
    for message, row in zip(messages, rows, strict=False):
        with error_context(row_name(row, message.id or None)):
            prompts.append(wire.prompt_from_wire(message))
    return prompts


def read_request(backend: Backend, message: Any, context: Any) -> Request:
    """The fields that the calls share, as far as this message has them."""
    refuse_unknown_fields(message)
    first_row = getattr(message, "first_row", 0)
    if not 0 <= first_row < 2**62:
        raise SteerlineError(f"first_row must be 0 or more, not {first_row}")
    prompts = message.prompts if hasattr(message, "prompts") else [message.prompt]
    rows = range(first_row, first_row + len(prompts))
    options = wire.object_from_wire(message.template_options, "template_options")
    with error_context("template_options"):
        backend.tokenizer.chat.check_options(json_copy(options))
    if not isinstance(message, pb.PatchRequest | pb.TokenizeRequest) and any(p.HasField("source") for p in prompts):
        raise SteerlineError("a prompt has a source, which only Patch takes")
    ended = threading.Event()
    context.add_done_callback(lambda _: ended.set())
    return Request(
        template_options=options,
        bos=message.bos,
        ended=ended,
        resolver=backend.vector_sets.resolver(getattr(message, "vector_sets", ())),
        prompts=read_prompts(backend, prompts, rows),
        rows=rows,
        choices=list(getattr(message, "choices", ())),
        values=check_values(getattr(message, "values", ())),
        steers=wire.steers_from_wire(getattr(message, "steers", ())),
    )


def read_labels(data: bytes) -> pa.Table | None:
    if not data:
        return None
    try:
        labels = wire.table_from_wire(data)
        labels.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise SteerlineError(f"labels is not an Arrow IPC stream ({error})") from None
    return labels


def usage_message(usage: Usage) -> pb.Usage:
    return pb.Usage(**usage.figures())


def check_reply(size: int) -> None:
    if size > 4 << 20:
        raise OverLimit(f"the reply would take {size} bytes, more than a message holds; send fewer prompts at a time")


class Replies:
    """Cuts one stream's tables into messages."""

    def __init__(self, kind: type, usage: Usage) -> None:
        self._usage = usage
        self._kind = kind
        self._done = 0

    async def send(self, stream: AsyncGenerator[Progress], context: Any) -> None:
        async with aclosing(stream):
            async for progress in stream:
                for reply in self._messages(progress):
                    await context.write(reply)

    def _messages(self, progress: Progress) -> Iterator[Any]:
        held: dict[str, Any] = {}
        for name, table in (("arrow", progress.table), ("scores", progress.scores)):
            for data in () if table is None else wire.table_to_wire(table):
                if held:
                    yield self._kind(**held, prompts_done=self._done, usage=usage_message(self._usage))
                held = {name: data}
        self._done = progress.prompts_done
        yield self._kind(**held, prompts_done=self._done, usage=usage_message(self._usage), warning=progress.warning)
