"""SteerlineService: each method reads its request, hands it to calls/, and writes the reply."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict
from typing import Any

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.vectors import Vectors, combined_hash
from steerline_server.calls.capture import capture
from steerline_server.calls.common import Backend, prepare
from steerline_server.calls.dump import Batch, Destination, dump
from steerline_server.calls.generate import generate
from steerline_server.calls.score import score
from steerline_server.calls.sweep import Grid, sweep
from steerline_server.rpc import messages
from steerline_server.rpc.errors import reported
from steerline_server.scheduler import Usage


class Service:
    def __init__(self, backend: "asyncio.Future[Backend]") -> None:
        self._backend = backend

    @asynccontextmanager
    async def _call(self, context: Any) -> AsyncIterator[Backend]:
        """Waits for the model to load, and turns the call's errors into its status."""
        async with reported(context):
            yield await asyncio.shield(self._backend)

    async def Info(self, request: pb.InfoRequest, context: Any) -> pb.InfoResponse:
        async with self._call(context) as backend:
            messages.refuse_unknown_fields(request)
            held = backend.vector_sets.preloaded
            return pb.InfoResponse(
                **{name: value for name, value in vars(backend.model).items() if hasattr(pb.InfoResponse(), name)},
                limits=pb.Limits(prompt_tokens=backend.tokenizer.max_tokens, **vars(backend.limits)),
                vectors=[pb.VectorInfo(name=name, layers=held.layers(name)) for name in held] if held else [],
                vectors_hash=held.hash if held else "",
            )

    async def PutVectors(self, chunks: AsyncIterator[pb.PutVectorsRequest], context: Any) -> pb.PutVectorsResponse:
        async with self._call(context) as backend:
            data = bytearray()
            async for message in chunks:
                messages.refuse_unknown_fields(message)
                data += message.chunk
                backend.vector_sets.check_size(len(data))
            key = await asyncio.to_thread(lambda: backend.vector_sets.put(Vectors._from_bytes(bytes(data))))
            return pb.PutVectorsResponse(vector_set=key)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        def tokenize(backend: Backend) -> pb.TokenizeResponse:
            reply = pb.TokenizeResponse()
            for prompt in request.prompts:
                prompt.ClearField("steers")
            checked = messages.read_request(backend, request)
            for row in prepare(backend, checked, need_choices=False, windowed=bool(request.window)):
                tokens = reply.results.add(count=len(row.context), choice_tokens=map(len, row.choices))
                if request.pieces:
                    tokens.token_ids.extend(row.context)
                    tokens.pieces.extend(map(backend.tokenizer.text, row.context))
            return messages.fitting(reply)

        async with self._call(context) as backend:
            return await asyncio.to_thread(tokenize, backend)

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        async with self._call(context) as backend:
            usage = Usage()
            rows, table, warning = await score(backend, messages.read_request(backend, request), usage)
            records = table.drop_columns("row").to_pylist()
            results = [
                pb.ScoreResult(**r, context_tokens=len(row.context)) for r, row in zip(records, rows, strict=True)
            ]
            spent, dtype = messages.usage_message(usage), backend.model.dtype
            return messages.fitting(pb.ScoreResponse(results=results, usage=spent, warning=warning, dtype=dtype))

    async def Sweep(self, request: pb.SweepRequest, context: Any) -> None:
        async with self._call(context) as backend:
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
            replies = messages.Replies(pb.SweepResponse)
            await replies.send(sweep(backend, checked, grid, replies.usage), context)

    async def Capture(self, request: pb.CaptureRequest, context: Any) -> None:
        async with self._call(context) as backend:
            checked, reading = messages.read_request(backend, request), wire.reading_from_wire(request)
            replies = messages.Replies(pb.CaptureResponse)
            await replies.send(capture(backend, checked, reading, replies.usage), context)

    async def Dump(self, parts: AsyncIterator[pb.DumpRequest], context: Any) -> None:
        async def batches() -> AsyncIterator[Batch]:
            row = 0
            await context.write(pb.DumpResponse(ready=True))
            async for part in parts:
                messages.refuse_unknown_fields(part)
                if not part.HasField("prompts"):
                    raise SteerlineError("every message after a dump's header must hold prompts")
                yield messages.read_prompts(part.prompts.prompts, row), messages.read_labels(part.prompts.labels)
                row += len(part.prompts.prompts)
                await context.write(pb.DumpResponse(ready=True))

        async with self._call(context) as backend:
            first = await anext(parts, pb.DumpRequest())
            messages.refuse_unknown_fields(first)
            header, asked = first.header, first.header.capture
            if not first.HasField("header") or asked.prompts or asked.choices or asked.values or asked.first_row:
                raise SteerlineError("a dump starts with a header, which has no prompts, choices, values or first_row")
            checked, reading = messages.read_request(backend, asked), wire.reading_from_wire(asked)
            held = backend.vector_sets.preloaded
            vectors_hash = combined_hash(held.hash if held else "", *asked.vector_sets)
            to, usage = Destination(header.name, header.rows, header.input_hash, vectors_hash), Usage()
            async with aclosing(dump(backend, to, checked, reading, batches(), usage)) as stream:
                async for done in stream:
                    await context.write(pb.DumpResponse(prompts_done=done, usage=messages.usage_message(usage)))
            await context.write(
                pb.DumpResponse(prompts_done=to.rows, complete=True, usage=messages.usage_message(usage))
            )

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        async with self._call(context) as backend:
            checked, usage = messages.read_request(backend, request), Usage()
            sampling, monitors = wire.sampling_from_wire(request), wire.monitors_from_wire(request.monitors)
            async with aclosing(generate(backend, checked, sampling, monitors, usage)) as stream:
                async for token in stream:
                    spent = messages.usage_message(usage) if token.finish_reason else None
                    await context.write(pb.GenerateResponse(**asdict(token), usage=spent))
