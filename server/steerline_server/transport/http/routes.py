"""The routes. Each reads its request, hands it to calls/, and writes the reply."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from steerline_data.errors import SteerlineError
from steerline_server.calls.common import Backend
from steerline_server.settings import Settings
from steerline_server.transport.admission import Admission, Limit
from steerline_server.transport.http import bodies
from steerline_server.transport.http.chat_prompts import chat_prompt
from steerline_server.transport.http.choices import GeneratedPart, PromptPart
from steerline_server.transport.http.errors import error_body
from steerline_server.transport.http.exchange import Endpoint, Exchange
from steerline_server.transport.http.generating import CheckedRequest, checked_chat, checked_completion
from steerline_server.transport.http.prompts import text_ids
from steerline_server.transport.http.reply_memory import ReplyMemory, token_bytes
from steerline_server.transport.http.reply_shapes import ModelJson, ReplyJson, TokenizedJson
from steerline_server.transport.http.steering import Models


class Routes:
    def __init__(self, admission: Admission, settings: Settings, models: Models) -> None:
        self._admission = admission
        self._models = models
        self._started = int(time.time())
        self._memory = ReplyMemory(settings.limits.result_bytes)

        def route(method: str, path: str, handle: Callable[[Exchange], Awaitable[None]], limit: Limit | None) -> Route:
            return Route(path, Endpoint(admission, settings, path, handle, limit), methods=[method])

        self.app = Starlette(
            routes=[
                route("POST", "/v1/completions", self._complete, "streams"),
                route("POST", "/v1/chat/completions", self._chat, "streams"),
                route("GET", "/v1/models", self._list_models, None),
                route("GET", "/v1/models/{model:path}", self._retrieve_model, None),
                route("POST", "/tokenize", self._tokenize, "queued_calls"),
                route("POST", "/detokenize", self._detokenize, "queued_calls"),
                route("GET", "/tokenizer_info", _tokenizer_info, None),
                Route("/health", self._health),
            ],
            exception_handlers={HTTPException: _no_route},
        )
        self.app.router.redirect_slashes = False

    async def _complete(self, exchange: Exchange) -> None:
        body = await asyncio.to_thread(bodies.parse, bodies.CompletionBody, exchange.body)
        checked = await asyncio.to_thread(checked_completion, exchange.backend, self._models, body, exchange.ended)
        await self._answer(checked, exchange)

    async def _chat(self, exchange: Exchange) -> None:
        body = await asyncio.to_thread(bodies.parse, bodies.ChatBody, exchange.body)
        checked = await asyncio.to_thread(checked_chat, exchange.backend, self._models, body, exchange.ended)
        await self._answer(checked, exchange)

    async def _answer(self, checked: CheckedRequest, exchange: Exchange) -> None:
        """Sends the reply. What is not streamed stays in memory until its client has taken it."""
        body = checked.body
        prompt_bytes = _prompt_bytes(checked)
        self._memory.check_fits(prompt_bytes + _generated_bytes(checked))
        with self._memory.one_reply(prompt_bytes, exchange.connection, growing=not body.stream) as share:
            if body.stream:
                await exchange.stream(_chunks(checked, exchange))
                return
            gathered = []
            async with aclosing(checked.choices.parts(exchange.usage)) as parts:
                async for part in parts:
                    if isinstance(part, GeneratedPart):
                        await self._memory.grow(share, token_bytes(body.top_count, len(checked.monitors)))
                    gathered.append(part)
            whole = await asyncio.to_thread(checked.reply.whole, gathered)
            self._memory.stop_growing(share)
            await exchange.reply(whole)

    async def _list_models(self, exchange: Exchange) -> None:
        models = [self._described(exchange.backend, name) for name in self._models.by_name]
        await exchange.reply({"object": "list", "data": models})

    async def _retrieve_model(self, exchange: Exchange) -> None:
        name = self._models.named(exchange.path_params["model"])
        await exchange.reply(self._described(exchange.backend, name))

    def _described(self, backend: Backend, name: str) -> ModelJson:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "steerline",
            "root": self._models.name,
            "max_model_len": backend.tokenizer.max_tokens,
            "monitors": [monitor.describe() for monitor in self._models.by_name[name].monitors],
        }

    async def _tokenize(self, exchange: Exchange) -> None:
        def tokenized() -> TokenizedJson:
            body = bodies.parse(bodies.TokenizeBody, exchange.body)
            tokenizer = exchange.backend.tokenizer
            bos = self._models.wants_bos(exchange.backend, body.model)
            has_prompt = body.prompt is not None
            if has_prompt == bool(body.messages):
                raise SteerlineError("give either prompt or messages")
            if body.prompt is None:
                ids = chat_prompt(tokenizer.chat, body).tokenised(tokenizer, bos).encoding.tokens.context
            else:
                ids = text_ids(tokenizer, body.prompt, body.add_special_tokens, bos, any_length=True)
            names = list(map(tokenizer.text, ids)) if body.return_token_strs else None
            return {"count": len(ids), "max_model_len": tokenizer.max_tokens, "tokens": ids, "token_strs": names}

        await exchange.reply(await asyncio.to_thread(tokenized))

    async def _detokenize(self, exchange: Exchange) -> None:
        def spelled() -> str:
            body = bodies.parse(bodies.DetokenizeBody, exchange.body)
            vocabulary = exchange.backend.model.vocabulary
            self._models.named(body.model or self._models.name)  # which refuses an unknown one
            largest = max(body.tokens, default=0)
            if largest >= vocabulary:
                raise SteerlineError(f"token id {largest} is outside the model's vocabulary of {vocabulary}")
            return exchange.backend.tokenizer.spelling.decode(body.tokens)

        await exchange.reply({"prompt": await asyncio.to_thread(spelled)})

    async def _health(self, request: HttpRequest) -> Response:
        """Says whether the server takes calls. It needs no token, as with gRPC."""
        return Response(status_code=HTTPStatus.OK if self._admission.serving else HTTPStatus.SERVICE_UNAVAILABLE)


def _prompt_bytes(checked: CheckedRequest) -> int:
    """Returns the memory that the reply takes for its prompts' own tokens."""
    body = checked.body
    if not body.returns_prompt:
        return 0
    lengths = [len(prompt.context) for prompt in checked.prompts]
    held_tokens = max(lengths) if body.stream else body.n * sum(lengths)  # a stream has one prompt at a time
    return held_tokens * token_bytes(body.prompt_top_count)


def _generated_bytes(checked: CheckedRequest) -> int:
    """Returns the most memory that the reply takes for generated tokens, or 0 if it holds none or names no limit."""
    body = checked.body
    if body.stream or body.token_limit is None:
        return 0
    return len(checked.prompts) * body.n * body.token_limit * token_bytes(body.top_count, len(checked.monitors))


async def _chunks(checked: CheckedRequest, exchange: Exchange) -> AsyncGenerator[ReplyJson]:
    async with aclosing(checked.choices.parts(exchange.usage)) as parts:
        async for part in parts:
            if isinstance(part, PromptPart):  # which is large, and is ready for each of `n` choices without a wait
                yield await asyncio.to_thread(checked.reply.chunk, part)
            else:
                yield checked.reply.chunk(part)
    if checked.body.stream_options.include_usage:
        yield checked.reply.usage_chunk()


async def _tokenizer_info(exchange: Exchange) -> None:
    tokenizer = exchange.backend.tokenizer.pretrained
    info = {
        "tokenizer_class": type(tokenizer).__name__,
        "chat_template": tokenizer.chat_template,
        "bos_token": tokenizer.bos_token,
        "eos_token": tokenizer.eos_token,
        "pad_token": tokenizer.pad_token,
    }
    await exchange.reply(info)


def _no_route(request: HttpRequest, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse(error_body(error.status_code, error.detail), error.status_code, error.headers)
