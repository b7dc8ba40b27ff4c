"""A request's choices, each a generation and perhaps the echo of its prompt, as one stream of parts."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from steerline_data.errors import SteerlineError
from steerline_data.generating import Sampling, Token
from steerline_server.calls.common import Backend, Request, Row
from steerline_server.calls.generate import check_room, continue_row
from steerline_server.calls.interleaving import interleaved
from steerline_server.calls.prompt_logprobs import prompt_logprobs
from steerline_server.scheduling.chunks import Usage
from steerline_server.transport.http.bodies import Generating

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True, slots=True)
class Part:
    index: int  # of its choice
    tokens: Sequence[Token]
    echoed: bool = False  # they are the prompt's


class Choices:
    """Makes every check, so that a request fails before its reply has begun."""

    def __init__(
        self,
        backend: Backend,
        request: Request,
        rows: Sequence[Row],
        body: Generating,
        max_tokens: int | None,
        logprobs: int | None,
        echo: bool,
    ) -> None:
        self._backend, self._request, self.rows, self.n = backend, request, rows, body.n
        self.logprobs, self._echo = logprobs, echo
        given: dict[str, Any] = dict(backend.generation_config) | body.model_dump(
            exclude_none=True, include=set(_SAMPLING)
        )
        if 0 < given.get("temperature", 1) < 0.01:
            given["temperature"] = 0.01  # as vLLM does
        if max_tokens == 0 and not echo:
            raise SteerlineError("max_tokens must be at least 1, or 0 with echo")
        stop = [one for one in ([body.stop] if isinstance(body.stop, str) else body.stop) if one]
        sampling = Sampling(
            1,
            **{n: given[n] for n in _SAMPLING if n in given},
            n=body.n,
            seed=None if body.seed is None or body.seed == -1 else body.seed % 2**63,
            stop=stop,
            logprobs=logprobs,
            ignore_eos=body.ignore_eos,
        )
        self._samplings = []
        for row in rows:
            room = min(backend.longest_generation - len(row.context), given.get("max_new_tokens") or 2**31 - 1)
            count = max(room, 1) if max_tokens is None else max_tokens
            self._samplings.append(replace(sampling, max_tokens=count) if count else None)
            if own := self._samplings[-1]:
                check_room(backend, row, own)

    @property
    def most_tokens(self) -> tuple[int, int]:
        """That can be echoed, and generated."""
        echoed = sum(len(row.context) for row in self.rows) * self._echo
        return echoed * self.n, sum(one.max_tokens for one in self._samplings if one) * self.n

    async def parts(self, usage: Usage) -> AsyncGenerator[Part]:
        """Each choice's last token has a `finish_reason`."""
        if self._echo:  # first, so that the generations find their prompts in the prefix cache
            async with aclosing(prompt_logprobs(self._backend, self.rows, self.logprobs, usage)) as prompts:
                async for at, tokens in prompts:
                    if self._samplings[at] is None:
                        tokens[-1] = replace(tokens[-1], finish_reason="length")
                    for index in range(at * self.n, (at + 1) * self.n):
                        yield Part(index, tokens, echoed=True)
        usages = []
        streams = []
        for row, sampling in zip(self.rows, self._samplings, strict=True):
            if sampling:  # for every row or, with max_tokens 0, for none
                usages.append(Usage())
                streams.append(continue_row(self._backend, self._request, row, sampling, (), usages[-1]))
        try:
            async with aclosing(interleaved(streams)) as generated:
                async for at, token in generated:
                    yield Part(at * self.n + token.sample, [token])
        finally:
            usage.add_concurrent(usages)
