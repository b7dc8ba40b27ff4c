"""A request's choices, each a generation and perhaps its prompt's own tokens, as one stream of parts."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from steerline_data.errors import SteerlineError
from steerline_data.generating import Sampling, Token
from steerline_server.calls.common import Backend
from steerline_server.calls.generate import check_room, continue_prompt
from steerline_server.calls.interleaving import interleaved
from steerline_server.calls.monitors import CheckedMonitors
from steerline_server.calls.prompt_logprobs import prompt_logprobs
from steerline_server.calls.prompts import CheckedPrompt
from steerline_server.errors import PoolTooSmall
from steerline_server.scheduling.chunks import Usage
from steerline_server.transport.http.bodies import GeneratingBody

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_LEAST_TEMPERATURE = 0.01  # as in vLLM, a lower one is raised to this, unless it is 0
_NO_SEED = -1  # as in vLLM


@dataclass(frozen=True, slots=True)
class PromptPart:
    """The tokens of a choice's prompt. They come before any that it generates."""

    index: int  # of the choice
    tokens: Sequence[Token]


@dataclass(frozen=True, slots=True)
class GeneratedPart:
    index: int  # of the choice
    token: Token


ChoicePart = PromptPart | GeneratedPart


class ChoiceStreams:
    """Runs a request's choices, `n` for each prompt in turn.

    Its constructor makes every check, so that a request fails before its reply has begun.
    """

    def __init__(
        self, backend: Backend, prompts: Sequence[CheckedPrompt], monitors: CheckedMonitors, body: GeneratingBody
    ) -> None:
        self._backend = backend
        self._prompts = prompts
        self._monitors = monitors
        self._body = body
        if body.token_limit == 0 and not body.echoes:
            raise SteerlineError("max_tokens must be at least 1, or 0 with echo")
        if body.token_limit == 0 and monitors.given:
            raise SteerlineError("monitors read generated tokens, and max_tokens 0 has none; ask for at least 1")
        sampling = _sampling(backend, body)
        self._samplings: list[Sampling] = []  # one for each prompt, or none where nothing is generated
        if body.token_limit != 0:
            self._samplings = [_for_prompt(backend, prompt, sampling, body.token_limit) for prompt in prompts]

    async def parts(self, usage: Usage) -> AsyncGenerator[ChoicePart]:
        """Yields the parts of all choices, mixed. The last token that each generates has a `finish_reason`."""
        n = self._body.n
        if self._body.returns_prompt:  # first, so that the generations find their prompts in the prefix cache
            scored = prompt_logprobs(self._backend, self._prompts, self._body.prompt_top_count, usage)
            async with aclosing(scored) as scored_prompts:
                async for prompt_index, tokens in scored_prompts:
                    for index in range(prompt_index * n, (prompt_index + 1) * n):
                        yield PromptPart(index, tokens)
        if self._body.token_limit == 0:
            return
        usages = [Usage() for _ in self._samplings]
        streams = [
            continue_prompt(self._backend, prompt, sampling, self._monitors, prompt_usage)
            for prompt, sampling, prompt_usage in zip(self._prompts, self._samplings, usages, strict=True)
        ]
        try:
            async with aclosing(interleaved(streams)) as generated:
                async for prompt_index, token in generated:
                    yield GeneratedPart(prompt_index * n + token.sample, token)
        finally:
            usage.add_concurrent(usages)


def _sampling(backend: Backend, body: GeneratingBody) -> Sampling:
    """Returns the request's sampling, over the checkpoint's defaults. `_for_prompt` sets its `max_tokens`."""
    fields = {name: value for name, value in backend.generation_config.items() if name in _SAMPLING}
    fields |= body.model_dump(exclude_none=True, include=set(_SAMPLING))
    if 0 < fields.get("temperature", 1) < _LEAST_TEMPERATURE:
        fields["temperature"] = _LEAST_TEMPERATURE
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    seed = None
    if body.seed is not None and body.seed != _NO_SEED:
        seed = body.seed % 2**63  # ours are never negative
    return Sampling(
        **fields,
        n=body.n,
        seed=seed,
        stop=[stop for stop in stops if stop],
        logprobs=body.top_count,
        ignore_eos=body.ignore_eos,
    )


def _for_prompt(backend: Backend, prompt: CheckedPrompt, sampling: Sampling, max_tokens: int | None) -> Sampling:
    """Returns the sampling with the prompt's `max_tokens`, which by default are the rest of the context."""
    room = backend.longest_generation - len(prompt.context)
    if max_tokens is None:
        checkpoint_default = backend.generation_config.get("max_new_tokens") or room
        max_tokens = max(min(room, checkpoint_default), 1)  # with no room at all, the checks below refuse it
    limited = replace(sampling, max_tokens=max_tokens)
    check_room(backend, prompt, limited)
    if max_tokens > room:  # to a client, a KV pool that is smaller than the context is a shorter context
        message = "the prompt and max_tokens do not fit in the KV pool"
        raise PoolTooSmall(message, backend.longest_generation, str(len(prompt.context)), max_tokens)
    return limited
