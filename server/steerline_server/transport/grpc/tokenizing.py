"""The reply to Tokenize."""

from dataclasses import replace

from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import error_context
from steerline_server.calls.common import Backend, Request, prepare
from steerline_server.transport.grpc.messages import check_reply


def tokenize(backend: Backend, checked: Request, asked: pb.TokenizeRequest) -> pb.TokenizeResponse:
    reply = pb.TokenizeResponse(results=_results(backend, checked, asked))
    paired = [at for at, prompt in enumerate(checked.prompts) if prompt.source]
    if paired:
        with error_context("the source"):
            sources = [checked.prompts[at].source_as_run() for at in paired]
            theirs = _results(
                backend, replace(checked, prompts=sources, rows=[checked.rows[at] for at in paired]), asked
            )
        for at, tokens in zip(paired, theirs, strict=True):
            reply.results[at].source.CopyFrom(tokens)
            reply.results[at].too_long |= tokens.too_long
    check_reply(reply.ByteSize())
    return reply


def _results(backend: Backend, checked: Request, asked: pb.TokenizeRequest) -> list[pb.Tokens]:
    results, windowed, tokenizer = [], bool(asked.window), backend.tokenizer
    rows = prepare(backend, checked, need_choices=False, windowed=windowed, any_length=True)
    for row, prompt in zip(rows, checked.prompts, strict=True):
        results.append(tokens := pb.Tokens(count=len(row.context), choice_tokens=map(len, row.choices)))
        tokens.too_long = not windowed and tokenizer.too_long(row.context, row.choices)
        if not tokens.too_long and (prompt.spans or tokenizer.pretrained.is_fast):
            with error_context(str(row)):
                tokens.spans.extend(
                    pb.Span(name=name, start=its.start, stop=its.stop) for name, its in row.spans().items()
                )
        if asked.pieces:
            tokens.token_ids.extend(row.context)
            tokens.pieces.extend(map(tokenizer.text, row.context))
    return results
