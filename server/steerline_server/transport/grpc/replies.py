"""Making replies that fit a message."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import TypeVar

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.generating import Token
from steerline_data.sae import Sae
from steerline_data.store.manifest import FORMAT
from steerline_data.vectors import Vectors
from steerline_server.calls.common import AnyPrompt, Backend, NextRows
from steerline_server.calls.score import ScoreResults
from steerline_server.limits import OverLimit
from steerline_server.scheduling.chunks import Usage
from steerline_server.tokenization.tokens import Tokenizer
from steerline_server.transport.grpc.calls import Context

Reply = TypeVar(
    "Reply",
    pb.SweepResponse,
    pb.LossResponse,
    pb.PatchResponse,
    pb.AttentionResponse,
    pb.LogitAttributionResponse,
    pb.ScoreEdgesResponse,
    pb.FaithfulnessResponse,
    pb.LensResponse,
    pb.CaptureResponse,
)
_GRPC_MESSAGE_BYTES = 4 << 20  # the most that a client takes by default
_MOST_HELD_BYTES = 4 << 10  # of one call's tokens on the wire, which is some hundreds without monitors


def check_reply(size: int) -> None:
    if size > _GRPC_MESSAGE_BYTES:
        raise OverLimit(f"the reply would take {size} bytes, more than a message holds; send fewer prompts at a time")


def count_choices(prompts: Sequence[AnyPrompt], choices: Sequence[str]) -> int:
    """Returns how many choices the prompts have in all, where `choices` are the call's."""
    return sum(len(prompt.choices or choices) for prompt in prompts)


def usage_message(usage: Usage) -> pb.Usage:
    return wire.message_of(pb.Usage, usage.figures()._asdict())


def info_reply(backend: Backend) -> pb.InfoResponse:
    model = backend.model
    preloaded = backend.vector_sets.preloaded
    vector_sets = [held for held in preloaded if isinstance(held, Vectors)]
    saes = [held for held in preloaded if isinstance(held, Sae)]
    fields = {name: value for name, value in vars(model).items() if name in pb.InfoResponse.DESCRIPTOR.fields_by_name}
    fields["layer_widths"] = {site: pb.LayerWidths(widths=widths) for site, widths in model.layer_widths.items()}
    return pb.InfoResponse(
        **fields,
        sites=list(model.site_widths),
        limits=pb.Limits(**vars(backend.limits)),
        vectors=[pb.VectorInfo(name=name, layers=vectors.layers(name)) for vectors in vector_sets for name in vectors],
        saes=[sae.name for sae in saes],
        saes_with_bos=[sae.name for sae in saes if sae.settings.bos],
        sae_features={sae.name: sae.features for sae in saes},
        adds_bos=backend.tokenizer.adds_bos,
        has_chat_template=backend.tokenizer.chat.exists,
        pad_tokens=_pad_tokens(backend.tokenizer),
        vectors_hash=backend.vector_sets.preloaded_hash,
        fingerprint=backend.fingerprint,
        results_format=FORMAT,
        cache=pb.CacheInfo(**vars(backend.scheduler.engine.cache_info())),
    )


def _pad_tokens(tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens that people pad with. Where a tokenizer has no pad, they take an end token or the unknown."""
    pretrained = tokenizer.pretrained
    named = (pretrained.pad_token_id, pretrained.eos_token_id, pretrained.unk_token_id)
    return sorted({token for token in named if token is not None} | tokenizer.stop_tokens)


def score_reply(scored: ScoreResults, usage: Usage, dtype: str) -> pb.ScoreResponse:
    reply = pb.ScoreResponse(usage=usage_message(usage), warning=scored.warning, dtype=dtype)
    records = scored.table.drop_columns("row").to_pylist()
    for record, prompt in zip(records, scored.prompts, strict=True):
        reply.results.add(**record, context_tokens=len(prompt.context))
    check_reply(reply.ByteSize())
    return reply


async def send_tokens(
    tokens: AsyncGenerator[Token], samples: int, hold_back: bool, usage: Usage, context: Context
) -> None:
    """Writes a generation's tokens, each in a message of its own unless the caller lets them be held back."""
    unfinished = samples
    held: list[pb.GenerateResponse] = []
    held_bytes = 0
    async with aclosing(tokens):
        async for token in tokens:
            if token.finish_reason:
                unfinished -= 1
            reply = _token_reply(token, None if unfinished else usage)
            if hold_back and unfinished and held_bytes < _MOST_HELD_BYTES:
                held.append(reply)
                held_bytes += reply.ByteSize()
                continue
            reply.earlier_tokens.extend(held)
            held = []
            held_bytes = 0
            await context.write(reply)


def _token_reply(token: Token, usage: Usage | None) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        token_id=token.token_id,
        text=token.text,
        readings=token.readings,
        steers=token.steers,
        logprob=token.logprob,
        top_logprobs=token.top_logprobs,
        finish_reason=token.finish_reason,
        monitor=token.monitor,
        sample=token.sample,
        usage=None if usage is None else usage_message(usage),
    )


async def send_tables(kind: type[Reply], stream: AsyncGenerator[NextRows], usage: Usage, context: Context) -> None:
    """Writes a call's results as messages of this kind."""
    done_before = 0
    async with aclosing(stream):
        async for results in stream:
            for fields in _table_messages(results, done_before):
                await context.write(wire.message_of(kind, {**fields, "usage": usage_message(usage)}))
            done_before = results.prompts_done


def _table_messages(results: NextRows, done_before: int) -> Iterator[dict[str, object]]:
    """Yields each message's fields. Only the last has the warning, and counts these results' prompts as done."""
    held: dict[str, bytes] = {}  # a piece of a table waits until it is known whether another follows
    for name, table in (("arrow", results.table), ("scores", results.scores)):
        if table is None:
            continue
        for data in wire.table_to_wire(table):
            if held:
                yield {**held, "prompts_done": done_before}
            held = {name: data}
    yield {**held, "prompts_done": results.prompts_done, "warning": results.warning}
