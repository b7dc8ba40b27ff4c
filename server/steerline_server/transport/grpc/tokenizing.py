"""The reply to Tokenize."""

from dataclasses import replace

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import error_context
from steerline_data.positions import OWN_REPLY, Spans
from steerline_data.specs import TokenizeSpec
from steerline_server.calls.common import Backend, Request
from steerline_server.calls.prompts import CheckedPrompt, check_prompts
from steerline_server.transport.grpc.replies import check_reply

_REPLY_BYTES = wire.MESSAGE_BYTES  # up to which a reply is filled with encodings
_FRAMING_BYTES = 16  # a bound on the tags and lengths that an encoding adds to the messages around it


def tokenize(backend: Backend, spec: TokenizeSpec, request: Request) -> pb.TokenizeResponse:
    prompts = check_prompts(backend, spec, request)
    sources = _sources(backend, spec, request)
    reply = pb.TokenizeResponse()
    for index, prompt in enumerate(prompts):
        result = reply.results.add()
        _describe(backend, spec, prompt, result)
        if index in sources:
            _describe(backend, spec, sources[index], result.source)
            result.too_long = result.too_long or result.source.too_long
    check_reply(reply.ByteSize())

    room = _REPLY_BYTES - reply.ByteSize()
    for index, (prompt, result) in enumerate(zip(prompts, reply.results, strict=True)):
        if result.too_long:
            continue
        room -= _add_encoding(prompt, result, room)
        if index in sources:
            room -= _add_encoding(sources[index], result.source, room)
    return reply


def _sources(backend: Backend, spec: TokenizeSpec, request: Request) -> dict[int, CheckedPrompt]:
    """Returns the source of each prompt that has one, by the prompt's place in the request."""
    paired = [index for index, prompt in enumerate(request.prompts) if prompt.source]
    if not paired:
        return {}
    with error_context("the source"):
        sources = [request.prompts[index].source_as_run() for index in paired]
        rows = [request.rows[index] for index in paired]
        checked = check_prompts(backend, spec, replace(request, prompts=sources, rows=rows))
    return dict(zip(paired, checked, strict=True))


def _describe(backend: Backend, spec: TokenizeSpec, prompt: CheckedPrompt, result: pb.Tokens) -> None:
    result.count = len(prompt.context)
    result.choice_tokens.extend(map(len, prompt.choices))
    result.too_long = not spec.window and backend.tokenizer.too_long(prompt.encoding.tokens)
    result.spans.extend(_span_messages(prompt.spans))
    if spec.pieces:
        result.token_ids.extend(prompt.context)
        result.pieces.extend(map(backend.tokenizer.text, prompt.context))
        result.piece_bytes.extend(map(backend.tokenizer.spelling.bytes_of, prompt.context))


def _add_encoding(prompt: CheckedPrompt, result: pb.Tokens, room: int) -> int:
    """Puts the prompt's encoding in its result if it fits `room`, and returns the bytes that this took."""
    encoding = pb.Encoding(
        context=prompt.context,
        choices=[pb.TokenIds(ids=ids) for ids in prompt.choices],
        spans=_span_messages(prompt.spans),
        from_text=prompt.encoding.from_text,
    )
    size = int(encoding.ByteSize()) + _FRAMING_BYTES
    if size > room:
        return 0
    result.encoding.CopyFrom(encoding)
    return size


def _span_messages(spans: Spans) -> list[pb.Span]:
    return [
        pb.Span(name=name, start=span.start, stop=span.stop, own_reply=name == "reply" and OWN_REPLY in spans)
        for name, span in spans.items()
        if name != OWN_REPLY
    ]
