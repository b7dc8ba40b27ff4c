"""SteerlineService: each method reads its request, hands it to calls/, and writes the reply."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.vectors import combined_hash
from steerline_server.calls.capture import capture
from steerline_server.calls.common import Backend, prepare
from steerline_server.calls.dump import Batch, Destination, dump
from steerline_server.calls.generate import generate
from steerline_server.calls.score import score
from steerline_server.calls.sweep import Grid, sweep
from steerline_server.rpc import messages
from steerline_server.rpc.door import Door


class Service:
    def __init__(self, door: Door) -> None:
        self._call = door.call

    async def Info(self, request: pb.InfoRequest, context: Any) -> pb.InfoResponse:
        async with self._call("Info", context) as (backend, _):
            messages.refuse_unknown_fields(request)
            held = backend.vector_sets.preloaded
            return pb.InfoResponse(
                **{name: value for name, value in vars(backend.model).items() if hasattr(pb.InfoResponse(), name)},
                limits=pb.Limits(**vars(backend.limits)),
                vectors=[pb.VectorInfo(name=name, layers=held.layers(name)) for name in held] if held else [],
                vectors_hash=held.hash if held else "",
                fingerprint=backend.fingerprint,
            )

    async def PutVectors(self, parts: AsyncIterator[pb.PutVectorsRequest], context: Any) -> pb.PutVectorsResponse:
        async def chunks() -> AsyncIterator[bytes]:
            async for part in parts:
                messages.refuse_unknown_fields(part)
                yield part.chunk

        async with self._call("PutVectors", context) as (backend, _):
            return pb.PutVectorsResponse(vector_set=await backend.vector_sets.upload(chunks()))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        def tokenize(backend: Backend) -> pb.TokenizeResponse:
            reply, windowed = pb.TokenizeResponse(), bool(request.window)
            for prompt in request.prompts:
                prompt.ClearField("steers")
            checked = messages.read_request(backend, request)
            messages.check_reply(sum(len(prompt.choices or checked.choices) for prompt in checked.prompts))
            for row in prepare(backend, checked, need_choices=False, windowed=windowed, any_length=True):
                tokens = reply.results.add(count=len(row.context), choice_tokens=map(len, row.choices))
                tokens.too_long = not windowed and backend.tokenizer.too_long(row.context, row.choices)
                if request.pieces:
                    tokens.token_ids.extend(row.context)
                    tokens.pieces.extend(map(backend.tokenizer.text, row.context))
            messages.check_reply(reply.ByteSize())
            return reply

        async with self._call("Tokenize", context) as (backend, _):
            return await asyncio.to_thread(tokenize, backend)

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        async with self._call("Score", context) as (backend, usage):
            checked = messages.read_request(backend, request)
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
            checked = messages.read_request(backend, request)
            grid = Grid(
                vectors=list(request.vectors),
                layers=list(request.layers),
                alphas=list(request.alphas),
                op=request.op or "add",
                scale=request.scale or "absolute",
                positions=request.positions or "all",
                logprobs=request.logprobs,
            )
            await messages.Replies(pb.SweepResponse, usage).send(sweep(backend, checked, grid, usage), context)

    async def Capture(self, request: pb.CaptureRequest, context: Any) -> None:
        async with self._call("Capture", context) as (backend, usage):
            checked, reading = messages.read_request(backend, request), wire.reading_from_wire(request)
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
            checked, reading = messages.read_request(backend, asked), wire.reading_from_wire(asked)
            held = backend.vector_sets.preloaded
            vectors_hash = combined_hash(held.hash if held else "", *asked.vector_sets)
            to = Destination(header.name, header.rows, header.input_hash, vectors_hash, dict(header.skipped))
            async with aclosing(dump(backend, to, checked, reading, batches(), usage)) as stream:
                async for done in stream:
                    await context.write(pb.DumpResponse(prompts_done=done, usage=messages.usage_message(usage)))
            await context.write(
                pb.DumpResponse(prompts_done=to.rows, complete=True, usage=messages.usage_message(usage))
            )

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        async with self._call("Generate", context) as (backend, usage):
            checked = messages.read_request(backend, request)
            sampling, monitors = wire.sampling_from_wire(request), wire.monitors_from_wire(request.monitors)
            async with aclosing(generate(backend, checked, sampling, monitors, usage)) as stream:
                async for token in stream:
                    spent = messages.usage_message(usage) if token.finish_reason else None
                    await context.write(pb.GenerateResponse(**asdict(token), usage=spent))
