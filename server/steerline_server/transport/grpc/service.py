"""SteerlineService: each method reads its spec and its prompts, hands them to calls/, and writes the reply."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container, Sequence
from contextlib import aclosing
from functools import partial
from typing import TypeVar

from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError, error_context
from steerline_data.specs import Spec
from steerline_data.vectors import combined_hash
from steerline_server.calls.attention import attention
from steerline_server.calls.capture import capture
from steerline_server.calls.circuit import faithfulness, score_edges
from steerline_server.calls.common import Backend, NextRows, Request
from steerline_server.calls.dump import Destination, LabelledPrompts, dump
from steerline_server.calls.entail import entail
from steerline_server.calls.generate import generate
from steerline_server.calls.lens import lens
from steerline_server.calls.logit_attribution import logit_attribution
from steerline_server.calls.loss import loss
from steerline_server.calls.patch import patch
from steerline_server.calls.score import score
from steerline_server.calls.sweep import sweep
from steerline_server.calls.train import train
from steerline_server.scheduling.chunks import Usage
from steerline_server.transport.admission import Admission
from steerline_server.transport.grpc import replies, specs, training
from steerline_server.transport.grpc.calls import AdmittedCall, Context, admitted
from steerline_server.transport.grpc.requests import read_labels, read_prompts, refuse_unknown_fields
from steerline_server.transport.grpc.tokenizing import tokenize

S = TypeVar("S", bound=Spec)
TableRequest = TypeVar(
    "TableRequest",
    bound=pb.SweepRequest
    | pb.LossRequest
    | pb.PatchRequest
    | pb.AttentionRequest
    | pb.LogitAttributionRequest
    | pb.ScoreEdgesRequest
    | pb.FaithfulnessRequest
    | pb.CaptureRequest,
)
_DEFAULT_LENS_TOKENS = 10
_SCORE_BYTES = 16  # of a reply, for each choice: its probability and its logprob


class Service:
    def __init__(self, admission: Admission) -> None:
        self._admitted = partial(admitted, admission)

    async def Info(self, message: pb.InfoRequest, context: Context) -> pb.InfoResponse:
        async with self._admitted("Info", context) as call:
            refuse_unknown_fields(message)
            return replies.info_reply(call.backend)

    async def PutVectors(
        self, messages: AsyncIterator[pb.PutVectorsRequest], context: Context
    ) -> pb.PutVectorsResponse:
        async def chunks() -> AsyncIterator[bytes]:
            async for message in messages:
                refuse_unknown_fields(message)
                yield message.chunk

        async with self._admitted("PutVectors", context) as call:
            return pb.PutVectorsResponse(vector_set=await call.backend.vector_sets.upload(chunks()))

    async def Tokenize(self, message: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._admitted("Tokenize", context) as call:
            for prompt in message.prompts:
                prompt.ClearField("steers")
            refuse_unknown_fields(message)
            spec = specs.tokenize_spec(message)
            request = call.request(spec, message.prompts, message.first_row)
            replies.check_reply(replies.count_choices(request.prompts, spec.choices))  # at least a byte for each
            return await asyncio.to_thread(tokenize, call.backend, spec, request)

    async def Score(self, message: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with self._admitted("Score", context) as call:
            refuse_unknown_fields(message)
            spec = specs.score_spec(message)
            request = call.request(spec, message.prompts, message.first_row, message.vector_sets)
            replies.check_reply(_SCORE_BYTES * replies.count_choices(request.prompts, spec.choices))
            scored = await score(call.backend, spec, request, call.usage)
            return replies.score_reply(scored, call.usage, call.backend.model.dtype)

    async def Sweep(self, message: pb.SweepRequest, context: Context) -> None:
        async with self._admitted("Sweep", context) as call:
            await _stream_tables(call, message, specs.sweep_spec, sweep, pb.SweepResponse)

    async def Loss(self, message: pb.LossRequest, context: Context) -> None:
        async with self._admitted("Loss", context) as call:
            await _stream_tables(call, message, specs.loss_spec, loss, pb.LossResponse)

    async def Patch(self, message: pb.PatchRequest, context: Context) -> None:
        async with self._admitted("Patch", context) as call:
            await _stream_tables(call, message, specs.patch_spec, patch, pb.PatchResponse)

    async def Attention(self, message: pb.AttentionRequest, context: Context) -> None:
        async with self._admitted("Attention", context) as call:
            await _stream_tables(call, message, specs.attention_spec, attention, pb.AttentionResponse)

    async def LogitAttribution(self, message: pb.LogitAttributionRequest, context: Context) -> None:
        async with self._admitted("LogitAttribution", context) as call:
            await _stream_tables(
                call, message, specs.logit_attribution_spec, logit_attribution, pb.LogitAttributionResponse
            )

    async def ScoreEdges(self, message: pb.ScoreEdgesRequest, context: Context) -> None:
        async with self._admitted("ScoreEdges", context) as call:
            await _stream_tables(call, message, specs.edge_scores_spec, score_edges, pb.ScoreEdgesResponse)

    async def Faithfulness(self, message: pb.FaithfulnessRequest, context: Context) -> None:
        async with self._admitted("Faithfulness", context) as call:
            await _stream_tables(call, message, specs.faithfulness_spec, faithfulness, pb.FaithfulnessResponse)

    async def Lens(self, message: pb.LensRequest, context: Context) -> None:
        async with self._admitted("Lens", context) as call:
            refuse_unknown_fields(message)
            resolver = call.backend.vector_sets.resolver(message.vector_sets)
            layers = tuple(message.layers) or "all"
            count = message.tokens or _DEFAULT_LENS_TOKENS
            results = lens(call.backend, resolver, message.vectors, layers, count, call.usage)
            await replies.send_tables(pb.LensResponse, results, call.usage, context)

    async def Capture(self, message: pb.CaptureRequest, context: Context) -> None:
        async with self._admitted("Capture", context) as call:
            await _stream_tables(call, message, specs.capture_spec, capture, pb.CaptureResponse)

    async def Dump(self, messages: AsyncIterator[pb.DumpRequest], context: Context) -> None:
        async with self._admitted("Dump", context) as call:
            header = await _dump_header(messages)
            spec = specs.capture_spec(header.capture)
            request = call.request(spec, prompts=(), vector_sets=header.capture.vector_sets)
            vectors_hash = combined_hash(call.backend.vector_sets.preloaded_hash, *header.capture.vector_sets)
            destination = Destination(header.name, header.rows, header.input_hash, vectors_hash, dict(header.skipped))
            prompts = _dump_prompts(call, messages, destination.skipped)
            async with aclosing(dump(call.backend, spec, request, destination, prompts, call.usage)) as progress:
                async for done in progress:
                    await context.write(pb.DumpResponse(prompts_done=done, usage=replies.usage_message(call.usage)))
            usage = replies.usage_message(call.usage)
            await context.write(pb.DumpResponse(prompts_done=destination.rows, complete=True, usage=usage))

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        async with self._admitted("Generate", context, weight=max(message.n, 1)) as call:
            refuse_unknown_fields(message)
            spec = specs.generate_spec(message)
            request = call.request(spec, [message.prompt], vector_sets=message.vector_sets)
            tokens = generate(call.backend, spec, request, call.usage)
            await replies.send_tokens(tokens, spec.sampling.n, message.hold_back, call.usage, context)

    async def Train(self, message: pb.TrainRequest, context: Context) -> None:
        async with self._admitted("Train", context) as call:
            refuse_unknown_fields(message)
            spec = training.train_spec(message)
            wanted = call.request(spec, message.prompts)
            with error_context("unwanted"):
                unwanted = call.request(spec, message.unwanted)
            async with aclosing(train(call.backend, spec, wanted, unwanted, call.usage)) as results:
                async for result in results:
                    await context.write(training.train_reply(result, call.usage))

    async def Entail(self, message: pb.EntailRequest, context: Context) -> pb.EntailResponse:
        async with self._admitted("Entail", context) as call:
            refuse_unknown_fields(message)
            entailed = await entail(call.backend, list(message.texts), list(message.hypotheses))
            return pb.EntailResponse(probs=entailed.probs, model=entailed.model, revision=entailed.revision)


async def _stream_tables(
    call: AdmittedCall,
    message: TableRequest,
    read_spec: Callable[[TableRequest], S],
    run: Callable[[Backend, S, Request, Usage], AsyncGenerator[NextRows]],
    reply_type: type[replies.Reply],
) -> None:
    """Runs the message's spec on its prompts, and writes the results as they come."""
    refuse_unknown_fields(message)
    spec = read_spec(message)
    vector_sets: Sequence[str] = getattr(message, "vector_sets", ())  # a circuit takes no steers
    request = call.request(spec, message.prompts, message.first_row, vector_sets)
    results = run(call.backend, spec, request, call.usage)
    await replies.send_tables(reply_type, results, call.usage, call.context)


async def _dump_header(messages: AsyncIterator[pb.DumpRequest]) -> pb.DumpHeader:
    first = await anext(messages, pb.DumpRequest())
    refuse_unknown_fields(first)
    capture = first.header.capture
    if not first.HasField("header") or capture.prompts or capture.choices or capture.values or capture.first_row:
        raise SteerlineError("a dump starts with a header, which has no prompts, choices, values or first_row")
    return first.header


async def _dump_prompts(
    call: AdmittedCall, messages: AsyncIterator[pb.DumpRequest], skipped: Container[int]
) -> AsyncIterator[LabelledPrompts]:
    """Yields the prompts of each message after the header, and tells the caller when it may send the next."""
    rows = (row for row in itertools.count() if row not in skipped)
    await call.context.write(pb.DumpResponse(ready=True))
    async for message in messages:
        refuse_unknown_fields(message)
        if not message.HasField("prompts"):
            raise SteerlineError("every message after a dump's header must hold prompts")
        prompts = read_prompts(call.backend, message.prompts.prompts, rows)
        yield LabelledPrompts(prompts, read_labels(message.prompts.labels))
        await call.context.write(pb.DumpResponse(ready=True))
