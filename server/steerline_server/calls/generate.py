"""Generate: tokens under steers, watched by monitors."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from steerline_data.errors import SteerlineError
from steerline_data.generating import Sampling, Token
from steerline_data.prompt import Prompt
from steerline_data.specs import GenerateSpec
from steerline_server.calls.common import Backend, Request
from steerline_server.calls.interleaving import interleaved
from steerline_server.calls.monitors import CheckedMonitors, check_monitors
from steerline_server.calls.prompts import CheckedPrompt, check_prompts
from steerline_server.engines.generation import Generation, Penalties, Sample
from steerline_server.errors import ContextTooLong, NotFinite
from steerline_server.limits import OverLimit
from steerline_server.scheduling.chunks import Usage
from steerline_server.tokenization.chat import opens_answer
from steerline_server.tokenization.text_stream import TextStream

_LONGEST_STOP = 256  # characters


async def generate(backend: Backend, spec: GenerateSpec, request: Request, usage: Usage) -> AsyncGenerator[Token]:
    """Yields the tokens of the prompt's samples as they come. Each sample's last has a `finish_reason`."""
    [given] = request.prompts
    if given.choices:
        raise SteerlineError("a prompt to continue cannot have choices")
    if isinstance(given, Prompt) and given.messages and not opens_answer(given):
        raise SteerlineError(
            "the messages end with the assistant's turn, which the template closes, so nothing is left to generate; "
            "to continue that text, take it out of the messages and give it as the prefill"
        )
    monitors = check_monitors(spec.monitors, request.resolver)
    [prompt] = await asyncio.to_thread(check_prompts, backend, spec, request, continued=spec.sampling.max_tokens > 1)
    check_room(backend, prompt, spec.sampling)
    async with aclosing(continue_prompt(backend, prompt, spec.sampling, monitors, usage)) as tokens:
        async for token in tokens:
            yield token


def check_room(backend: Backend, prompt: CheckedPrompt, sampling: Sampling) -> None:
    """Refuses a generation that is past the server's limits, or the model's."""
    backend.limits.check("streams", sampling.n, "samples", "lower n")
    backend.limits.check("stop_strings", len(sampling.stop), "stop strings", "give fewer")
    longest_stop = max(map(len, sampling.stop), default=0)
    if longest_stop > _LONGEST_STOP:
        raise OverLimit(
            f"a stop string of {longest_stop} characters is over the limit of {_LONGEST_STOP}; give its start"
        )
    if len(prompt.context) + sampling.max_tokens > backend.tokenizer.max_tokens:
        raise ContextTooLong(
            f"the prompt's {len(prompt.context)} tokens and max_tokens {sampling.max_tokens} are over the limit of "
            f"{backend.tokenizer.max_tokens}; lower max_tokens",
            backend.tokenizer.max_tokens,
            prompt_tokens=str(len(prompt.context)),
            max_tokens=sampling.max_tokens,
        )


def continue_prompt(
    backend: Backend, prompt: CheckedPrompt, sampling: Sampling, monitors: CheckedMonitors, usage: Usage
) -> AsyncGenerator[Token]:
    """Yields the tokens of the prompt's `n` samples, mixed. `usage` is whole by the time that the last token comes."""
    if sampling.n == 1:
        return _one_sample(backend, prompt, sampling, monitors, usage)
    usages = [Usage() for _ in range(sampling.n)]
    samples = []
    for number, sample_usage in enumerate(usages):
        seeded = replace(sampling, seed=sampling.seed_of("sample", number))
        samples.append(_one_sample(backend, prompt, seeded, monitors, sample_usage))
    return _mixed(samples, usages, usage)


async def _mixed(samples: list[AsyncGenerator[Token]], usages: list[Usage], total: Usage) -> AsyncGenerator[Token]:
    """Yields the samples' tokens as they come, each with its sample's number."""
    unfinished = len(samples)
    try:
        async with aclosing(interleaved(samples)) as tokens:
            async for number, token in tokens:
                numbered = replace(token, sample=number)
                if token.finish_reason:
                    unfinished -= 1
                if not unfinished:
                    break
                yield numbered
    finally:
        total.add_concurrent(usages)
    yield numbered  # the last token, held back until `total` is whole


async def _one_sample(
    backend: Backend, prompt: CheckedPrompt, sampling: Sampling, monitors: CheckedMonitors, usage: Usage
) -> AsyncGenerator[Token]:
    tokenizer = backend.tokenizer
    end_tokens = frozenset() if sampling.ignore_eos else tokenizer.stop_tokens
    generation = Generation(prompt.context, prompt.case, _sample(sampling, monitors), sampling.max_tokens, end_tokens)
    special_stops = tokenizer.special_tokens_in(sampling.stop)
    text = TextStream(tokenizer.spelling.continuation, prompt.context, sampling.stop, special_stops)
    began = time.monotonic()
    count = 0
    async with aclosing(backend.scheduler.generate(generation, usage)) as stream:
        async for sampled in stream:
            if not sampled.finite:
                raise NotFinite(f"token {count} comes from a state that holds NaN or infinity; lower alpha")
            count += 1
            _count_token(usage, len(prompt.context), count, time.monotonic() - began)
            readings = list(sampled.readings)
            steers = sorted({edit.steer for edit, acted in zip(prompt.case, sampled.acted, strict=True) if acted})
            tripped = monitors.first_tripped(readings)
            if tripped is not None:
                yield Token(
                    text=text.finish(), readings=readings, steers=steers, finish_reason="monitor", monitor=tripped
                )
                return
            is_end_token = sampled.id in end_tokens
            new_text = "" if is_end_token else text.add(sampled.id)
            token = Token(
                token_id=sampled.id,
                text=new_text,
                readings=readings,
                steers=steers,
                logprob=sampled.logprob,
                top_logprobs=dict(sampled.top_tokens),
            )
            if is_end_token or text.stopped or count == sampling.max_tokens:
                rest = text.finish()
                reason = "stop" if is_end_token or text.stopped else "length"
                yield replace(token, text=new_text + rest, finish_reason=reason)
                return
            yield token
    raise RuntimeError(f"the engine ended the generation after {count} tokens, for no reason")


def _sample(sampling: Sampling, monitors: CheckedMonitors) -> Sample:
    return Sample(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=max(sampling.top_k, 0),  # -1 and 0 both mean all
        min_p=sampling.min_p,
        penalties=Penalties(sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty),
        seed=sampling.seed,
        logprobs=sampling.logprobs,
        monitors=monitors.monitored,
    )


def _count_token(usage: Usage, prompt_length: int, generated: int, seconds: float) -> None:
    """Notes the latest token. The time up to the first one counts as queueing, and the rest as computing."""
    usage.tokens = prompt_length + generated - 1
    if generated == 1:
        usage.queue_seconds = seconds
    usage.compute_seconds = max(seconds - usage.queue_seconds, 0)
