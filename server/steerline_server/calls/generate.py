"""Generate: tokens under steers, watched by monitors."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from steerline_data.errors import SteerlineError, about
from steerline_data.generating import Monitor, Sampling, Token
from steerline_data.layers import model_layers
from steerline_server import metrics
from steerline_server.calls.common import Backend, Request, prepare
from steerline_server.calls.errors import NotFinite
from steerline_server.calls.text_stream import TextStream
from steerline_server.engines.base import Generation
from steerline_server.limits import OverLimit
from steerline_server.scheduler import Usage

_MOST_MONITORS = 4096


async def generate(
    backend: Backend, request: Request, sampling: Sampling, monitors: Sequence[Monitor], usage: Usage
) -> AsyncGenerator[Token]:
    """The last token has a `finish_reason`."""
    if request.prompts[0].choices:
        raise SteerlineError("a prompt to continue cannot have choices")
    [row] = await asyncio.to_thread(list, prepare(backend, request, need_choices=False))
    tokenizer = backend.tokenizer
    if len(row.context) + sampling.max_tokens > tokenizer.max_tokens:
        raise SteerlineError(
            f"the prompt's {len(row.context)} tokens and max_tokens {sampling.max_tokens} are over the limit of "
            f"{tokenizer.max_tokens}; lower max_tokens"
        )
    if len(monitors) > _MOST_MONITORS:
        raise OverLimit(f"{len(monitors)} monitors are over the limit of {_MOST_MONITORS}; capture projections instead")
    probes = []
    for index, monitor in enumerate(monitors):
        with about(f"monitor {index}"):
            [layer] = model_layers(monitor.layer, backend.model.layers)
            probes.append((layer, request.scope.unit(monitor.vector, layer)[0]))
    generation = Generation(
        context=row.context,
        variant=row.variant,
        probes=probes,
        max_tokens=sampling.max_tokens,
        stop_tokens=frozenset() if sampling.ignore_eos else tokenizer.stop_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=max(sampling.top_k, 0),
        seed=sampling.seed,
        logprobs=sampling.logprobs,
    )
    text, began, count = TextStream(tokenizer.decode, row.context, sampling.stop), time.monotonic(), 0
    async with aclosing(backend.generate(generation)) as stream:
        async for made in stream:
            if not made.finite:
                raise NotFinite(f"token {count} comes from a state that holds NaN or infinity; lower alpha")
            metrics.COMPUTED.inc(1 if count else len(row.context))
            count += 1
            usage.computed_tokens = usage.tokens = len(row.context) + count - 1
            if count == 1:
                usage.queue_seconds = time.monotonic() - began
            usage.compute_seconds = max(time.monotonic() - began - usage.queue_seconds, 0)
            steers = sorted({edit.steer for edit, acted in zip(row.variant, made.acted, strict=True) if acted})
            token = Token(readings=list(made.readings), steers=steers)
            if tripped := [index for index, monitor in enumerate(monitors) if monitor.trips(made.readings[index])]:
                yield replace(token, text=text.finish(), finish_reason="monitor", monitor=tripped[0])
                return
            ends = made.id in generation.stop_tokens
            token = replace(token, token_id=made.id, logprob=made.logprob, top_logprobs=dict(made.likeliest))
            token = replace(token, text="" if ends else text.add(made.id))
            if ends or text.stopped or count == sampling.max_tokens:
                rest = text.finish()
                yield replace(token, text=token.text + rest, finish_reason="stop" if ends or text.stopped else "length")
                return
            yield token
    raise RuntimeError(f"the engine ended the generation after {count} tokens, for no reason")
