"""SteerlineService: each method reads its request, hands it to calls/, and writes the reply."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import fields
from functools import partial
from typing import Any

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.generating import Token
from steerline_data.store.manifest import FORMAT
from steerline_data.vectors import Vectors, combined_hash
from steerline_server.calls.capture import capture
from steerline_server.calls.dump import Batch, Destination, dump
from steerline_server.calls.generate import generate
from steerline_server.calls.lens import lens
from steerline_server.calls.loss import loss
from steerline_server.calls.patch import patch
from steerline_server.calls.score import score
from steerline_server.calls.sweep import sweep
from steerline_server.tokenization.tokens import Tokenizer
from steerline_server.transport.admission import Admission
from steerline_server.transport.grpc import messages
from steerline_server.transport.grpc.calls import admitted
from steerline_server.transport.grpc.tokenizing import tokenize

_TOKEN_FIELDS = [field.name for field in fields(Token)]


class Service:
    def __init__(self, admission: Admission) -> None:
        self._call = partial(admitted, admission)

    async def Info(self, request: pb.InfoRequest, context: Any) -> pb.InfoResponse:
        async with self._call("Info", context) as (backend, _):
            messages.refuse_unknown_fields(request)
            held = backend.vector_sets.preloaded
            return pb.InfoResponse(
                **{name: value for name, value in vars(backend.model).items() if hasattr(pb.InfoResponse(), name)},
                sites=list(backend.model.site_widths),
                limits=pb.Limits(**vars(backend.limits)),
                vectors=[
                    pb.VectorInfo(name=name, layers=one.layers(name))
                    for one in held
                    if isinstance(one, Vectors)
                    for name in one
                ],
                saes=[one.name for one in held if not isinstance(one, Vectors)],
                saes_with_bos=[one.name for one in held if not isinstance(one, Vectors) and one.settings.bos],
                adds_bos=backend.tokenizer.adds_bos,
                pad_tokens=_pad_tokens(backend.tokenizer),
                vectors_hash=backend.vector_sets.preloaded_hash,
                fingerprint=backend.fingerprint,
                results_format=FORMAT,
                cache=pb.CacheInfo(**vars(backend.scheduler.engine.cache_info())),
            )

    async def PutVectors(self, parts: AsyncIterator[pb.PutVectorsRequest], context: Any) -> pb.PutVectorsResponse:
        async def chunks() -> AsyncIterator[bytes]:
            async for part in parts:
                messages.refuse_unknown_fields(part)
                yield part.chunk

        async with self._call("PutVectors", context) as (backend, _):
            return pb.PutVectorsResponse(vector_set=await backend.vector_sets.upload(chunks()))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with self._call("Tokenize", context) as (backend, _):
            for prompt in request.prompts:
                prompt.ClearField("steers")
            checked = messages.read_request(backend, request, context)
            messages.check_reply(sum(len(prompt.choices or checked.choices) for prompt in checked.prompts))
            return await asyncio.to_thread(tokenize, backend, checked, request)

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        async with self._call("Score", context) as (backend, usage):
            checked = messages.read_request(backend, request, context)
            messages.check_reply(16 * sum(len(prompt.choices or checked.choices) for prompt in checked.prompts))
            rows, table, warning = await score(backend, checked, usage)
            records = table.drop_columns("row").to_pylist()
            results = [
                pb.ScoreResult(**r, context_tokens=len(row.context)) for r, row in zip(records, rows, strict=True)
            ]
            spent, dtype = messages.usage_message(usage), backend.model.dtype
            reply = pb.ScoreResponse(results=results, usage=spent, warning=warning, dtype=dtype)
            messages.check_reply(reply.ByteSize())
            return reply

    async def Sweep(self, request: pb.SweepRequest, context: Any) -> None:
        async with self._call("Sweep", context) as (backend, usage):
            checked = messages.read_request(backend, request, context)
            spec = wire.sweep_from_wire(request)
            await messages.Replies(pb.SweepResponse, usage).send(sweep(backend, checked, spec, usage), context)

    async def Loss(self, request: pb.LossRequest, context: Any) -> None:
        async with self._call("Loss", context) as (backend, usage):
            checked, spec = messages.read_request(backend, request, context), wire.loss_from_wire(request)
            await messages.Replies(pb.LossResponse, usage).send(loss(backend, checked, spec, usage), context)

    async def Patch(self, request: pb.PatchRequest, context: Any) -> None:
        async with self._call("Patch", context) as (backend, usage):
            checked, spec = messages.read_request(backend, request, context), wire.patch_from_wire(request)
            await messages.Replies(pb.PatchResponse, usage).send(patch(backend, checked, spec, usage), context)

    async def Lens(self, request: pb.LensRequest, context: Any) -> None:
        async with self._call("Lens", context) as (backend, usage):
            messages.refuse_unknown_fields(request)
            resolver, layers = backend.vector_sets.resolver(request.vector_sets), tuple(request.layers) or "all"
            tables = lens(backend, resolver, request.vectors, layers, request.tokens or 10, usage)
            await messages.Replies(pb.LensResponse, usage).send(tables, context)

    async def Capture(self, request: pb.CaptureRequest, context: Any) -> None:
        async with self._call("Capture", context) as (backend, usage):
            checked, reading = messages.read_request(backend, request, context), wire.reading_from_wire(request)
            await messages.Replies(pb.CaptureResponse, usage).send(capture(backend, checked, reading, usage), context)

    async def Dump(self, parts: AsyncIterator[pb.DumpRequest], context: Any) -> None:
        async def batches() -> AsyncIterator[Batch]:
            rows = (row for row in itertools.count() if row not in to.skipped)
            await context.write(pb.DumpResponse(ready=True))
            async for part in parts:
                messages.refuse_unknown_fields(part)
                if not part.HasField("prompts"):
                    raise SteerlineError("every message after a dump's header must hold prompts")
                prompts = messages.read_prompts(backend, part.prompts.prompts, rows)
                yield prompts, messages.read_labels(part.prompts.labels)
                await context.write(pb.DumpResponse(ready=True))

        async with self._call("Dump", context) as (backend, usage):
            first = await anext(parts, pb.DumpRequest())
            messages.refuse_unknown_fields(first)
            header, asked = first.header, first.header.capture
            if not first.HasField("header") or asked.prompts or asked.choices or asked.values or asked.first_row:
                raise SteerlineError("a dump starts with a header, which has no prompts, choices, values or first_row")
            checked, reading = messages.read_request(backend, asked, context), wire.reading_from_wire(asked)
            vectors_hash = combined_hash(backend.vector_sets.preloaded_hash, *asked.vector_sets)
            to = Destination(header.name, header.rows, header.input_hash, vectors_hash, dict(header.skipped))
            async with aclosing(dump(backend, to, checked, reading, batches(), usage)) as stream:
                async for done in stream:
                    await context.write(pb.DumpResponse(prompts_done=done, usage=messages.usage_message(usage)))
            await context.write(
                pb.DumpResponse(prompts_done=to.rows, complete=True, usage=messages.usage_message(usage))
            )

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        async with self._call("Generate", context, weight=max(request.n, 1)) as (backend, usage):
            checked = messages.read_request(backend, request, context)
            sampling, monitors = wire.sampling_from_wire(request), wire.monitors_from_wire(request.monitors)
            async with aclosing(generate(backend, checked, sampling, monitors, usage)) as stream:
                unfinished = sampling.n
                async for token in stream:
                    if token.finish_reason:
                        unfinished -= 1
                    spent = None if unfinished else messages.usage_message(usage)
                    await context.write(
                        pb.GenerateResponse(**{name: getattr(token, name) for name in _TOKEN_FIELDS}, usage=spent)
                    )


def _pad_tokens(tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens that people pad with. Where a tokenizer has no pad, they take an end token or the unknown."""
    pretrained = tokenizer.pretrained
    named = (pretrained.pad_token_id, pretrained.eos_token_id, pretrained.unk_token_id)
    return sorted({token for token in named if token is not None} | tokenizer.stop_tokens)
