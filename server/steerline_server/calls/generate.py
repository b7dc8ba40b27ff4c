"""Generate: tokens under steers, watched by monitors."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from steerline_data.errors import SteerlineError, error_context
from steerline_data.generating import Monitor, Sampling, Token
from steerline_data.layers import model_layers
from steerline_server.calls.common import Backend, Request, Row, prepare
from steerline_server.calls.interleaving import interleaved
from steerline_server.engines.generation import Generation, MonitorDirection, Penalties, Sample
from steerline_server.errors import ContextTooLong, NotFinite
from steerline_server.limits import OverLimit
from steerline_server.scheduling.chunks import Usage
from steerline_server.tokenization.chat import opens_answer
from steerline_server.tokenization.text_stream import TextStream

_MOST_MONITORS = 4096
_LONGEST_STOP = 256  # characters


async def generate(
    backend: Backend, request: Request, sampling: Sampling, monitors: Sequence[Monitor], usage: Usage
) -> AsyncGenerator[Token]:
    """Yields the tokens of the prompt's samples as they come. Each sample's last has a `finish_reason`."""
    [prompt] = request.prompts
    if prompt.choices:
        raise SteerlineError("a prompt to continue cannot have choices")
    if prompt.messages and not opens_answer(prompt):
        raise SteerlineError(
            "the messages end with the assistant's turn, which the template closes, so nothing is left to generate; "
            "to continue that text, take it out of the messages and give it as the prefill"
        )
    [row] = await asyncio.to_thread(
        list, prepare(backend, request, need_choices=False, continued=sampling.max_tokens > 1)
    )
    check_room(backend, row, sampling)
    async with aclosing(continue_row(backend, request, row, sampling, monitors, usage)) as tokens:
        async for token in tokens:
            yield token


def check_room(backend: Backend, row: Row, sampling: Sampling) -> None:
    backend.limits.check("streams", sampling.n, "samples", "lower n")
    backend.limits.check("stop_strings", len(sampling.stop), "stop strings", "give fewer")
    if (longest := max(map(len, sampling.stop), default=0)) > _LONGEST_STOP:
        raise OverLimit(f"a stop string of {longest} characters is over the limit of {_LONGEST_STOP}; give its start")
    if len(row.context) + sampling.max_tokens > backend.tokenizer.max_tokens:
        raise ContextTooLong(
            f"the prompt's {len(row.context)} tokens and max_tokens {sampling.max_tokens} are over the limit of "
            f"{backend.tokenizer.max_tokens}; lower max_tokens",
            backend.tokenizer.max_tokens,
            prompt_tokens=str(len(row.context)),
            max_tokens=sampling.max_tokens,
        )


def continue_row(
    backend: Backend, request: Request, row: Row, sampling: Sampling, monitors: Sequence[Monitor], usage: Usage
) -> AsyncGenerator[Token]:
    """The tokens of the row's `n` samples, mixed. `usage` is whole by the time that the last token comes."""
    stream = _one_sample if sampling.n == 1 else _several_samples
    return stream(backend, request, row, sampling, monitors, usage)


async def _several_samples(
    backend: Backend, request: Request, row: Row, sampling: Sampling, monitors: Sequence[Monitor], usage: Usage
) -> AsyncGenerator[Token]:
    usages = [Usage() for _ in range(sampling.n)]
    streams = []
    for number, own_usage in enumerate(usages):
        seeded = replace(sampling, seed=sampling.seed_of("sample", number))
        streams.append(_one_sample(backend, request, row, seeded, monitors, own_usage))
    unfinished = sampling.n
    try:
        async with aclosing(interleaved(streams)) as tokens:
            async for number, token in tokens:
                numbered = replace(token, sample=number)
                if token.finish_reason:
                    unfinished -= 1
                if not unfinished:
                    break
                yield numbered
    finally:
        usage.add_concurrent(usages)
    yield numbered  # the last token, held back until `usage` is whole


async def _one_sample(
    backend: Backend, request: Request, row: Row, sampling: Sampling, monitors: Sequence[Monitor], usage: Usage
) -> AsyncGenerator[Token]:
    tokenizer = backend.tokenizer
    if len(monitors) > _MOST_MONITORS:
        raise OverLimit(f"{len(monitors)} monitors are over the limit of {_MOST_MONITORS}; capture projections instead")
    directions = []
    for index, monitor in enumerate(monitors):
        with error_context(f"monitor {index}"):
            [layer] = model_layers(monitor.layer, backend.model.layers)
            site = backend.model.site(layer, monitor.site, monitor.heads)
            directions.append(MonitorDirection(site.whole, request.resolver.probe(monitor.vector, site)))
    sample = Sample(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=max(sampling.top_k, 0),
        min_p=sampling.min_p,
        penalties=Penalties(sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty),
        seed=sampling.seed,
        logprobs=sampling.logprobs,
        monitors=directions,
    )
    stop_tokens = frozenset() if sampling.ignore_eos else tokenizer.stop_tokens
    generation = Generation(row.context, row.case, sample, sampling.max_tokens, stop_tokens)
    special_stops = tokenizer.special_tokens_in(sampling.stop)
    text = TextStream(tokenizer.spelling.continuation, row.context, sampling.stop, special_stops)
    began, count = time.monotonic(), 0
    async with aclosing(backend.scheduler.generate(generation, usage)) as stream:
        async for made in stream:
            if not made.finite:
                raise NotFinite(f"token {count} comes from a state that holds NaN or infinity; lower alpha")
            count += 1
            usage.tokens = len(row.context) + count - 1
            if count == 1:
                usage.queue_seconds = time.monotonic() - began
            usage.compute_seconds = max(time.monotonic() - began - usage.queue_seconds, 0)
            steers = sorted({edit.steer for edit, acted in zip(row.case, made.acted, strict=True) if acted})
            token = Token(readings=list(made.readings), steers=steers)
            if tripped := [index for index, monitor in enumerate(monitors) if monitor.trips(made.readings[index])]:
                yield replace(token, text=text.finish(), finish_reason="monitor", monitor=tripped[0])
                return
            ends = made.id in generation.stop_tokens
            token = replace(token, token_id=made.id, logprob=made.logprob, top_logprobs=dict(made.top_tokens))
            token = replace(token, text="" if ends else text.add(made.id))
            if ends or text.stopped or count == sampling.max_tokens:
                rest = text.finish()
                yield replace(token, text=token.text + rest, finish_reason="stop" if ends or text.stopped else "length")
                return
            yield token
    raise RuntimeError(f"the engine ended the generation after {count} tokens, for no reason")
