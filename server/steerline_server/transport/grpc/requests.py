"""Reading what a request has beside its spec: the prompts, their labels and the vector sets."""

import threading
from collections.abc import Iterable, Sequence

import pyarrow as pa
from google.protobuf.message import Message

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import OWN_REPLY
from steerline_data.prompt import check_values
from steerline_data.specs import PairSpec, Spec, TokenizeSpec
from steerline_server.calls.common import AnyPrompt, Backend, Request, prompt_name
from steerline_server.tokenization.choice_tokens import PromptTokens
from steerline_server.tokenization.encoding import EncodedPrompt, Encoding

_MOST_ROWS = 2**62  # so that every row's number fits an int64


def refuse_unknown_fields(message: Message) -> None:
    """A newer client's field, ignored, could mean an unsteered result that looks steered."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise SteerlineError(
            f"the {message.DESCRIPTOR.name} holds a field that this server does not know; upgrade the server"
        )


def read_request(
    backend: Backend,
    spec: Spec,
    prompts: Sequence[pb.Prompt],
    first_row: int,
    vector_sets: Sequence[str],
    ended: threading.Event,
) -> Request:
    if not 0 <= first_row < _MOST_ROWS:
        raise SteerlineError(f"first_row must be 0 or more, not {first_row}")
    with error_context("template_options"):
        backend.tokenizer.chat.check_options(spec.template_options or {})
    takes_sources = isinstance(spec, PairSpec | TokenizeSpec)
    if not takes_sources and any(prompt.HasField("source") for prompt in prompts):
        raise SteerlineError("a prompt has a source, which only Patch, ScoreEdges and Faithfulness take")
    resolver = backend.vector_sets.resolver(vector_sets)
    rows = range(first_row, first_row + len(prompts))
    return Request(read_prompts(backend, prompts, rows), rows, resolver, ended)


def read_prompts(backend: Backend, messages: Sequence[pb.Prompt], rows: Iterable[int]) -> list[AnyPrompt]:
    """Takes one of `rows` for each prompt, to name it in an error."""
    backend.limits.check("prompts", len(messages), "prompts", "send fewer at a time")
    prompts: list[AnyPrompt] = []
    for message, row in zip(messages, rows, strict=False):
        with error_context(prompt_name(row, message.id or None)):
            if message.HasField("encoding") or message.source.HasField("encoding"):
                prompts.append(_encoded_prompt(message))
            else:
                prompts.append(wire.prompt_from_wire(message))
    return prompts


def read_labels(data: bytes) -> pa.Table | None:
    if not data:
        return None
    try:
        labels = wire.table_from_wire(data)
        labels.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise SteerlineError(f"labels is not an Arrow IPC stream ({error})") from None
    return labels


def _encoded_prompt(message: pb.Prompt) -> EncodedPrompt:
    if not message.HasField("encoding"):
        raise SteerlineError("give an encoding for both a prompt and its source, or for neither")
    if message.text or message.token_ids or message.messages or message.prefill or message.spans:
        raise SteerlineError("an encoding takes the place of text, token_ids, messages, prefill and spans; give one")
    source = None
    if message.HasField("source"):
        with error_context("its source"):
            source = _encoded_prompt(message.source)
    return EncodedPrompt(
        _encoding(message.encoding),
        id=message.id if message.HasField("id") else None,
        choices=wire.choices_from_wire(message),
        values=check_values(message.values) if message.values else (),
        steers=wire.steers_from_wire(message.steers),
        source=source,
    )


def _encoding(message: pb.Encoding) -> Encoding:
    spans = {}
    for span in message.spans:
        if span.name in spans or span.text:
            raise SteerlineError("each span of an encoding needs a name of its own, and a start and a stop")
        spans[span.name] = range(span.start, span.stop)
        if span.own_reply:
            spans[OWN_REPLY] = spans[span.name]
    choices = tuple(tuple(choice.ids) for choice in message.choices)
    return Encoding(PromptTokens(tuple(message.context), choices), spans, message.from_text)
