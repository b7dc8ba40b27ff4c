"""A generation as a vLLM request, with each token matched to what the workers read for it."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing

from vllm.sampling_params import RequestOutputKind

from steerline_server.engines.base import Generation, Token
from steerline_server.engines.vllm.job import Job, Part, floats, pack_edits
from steerline_server.engines.vllm.link import Link


async def run_generation(link: Link, generation: Generation, hidden: int, emit: Callable[[Token], None]) -> None:
    length, variant = len(generation.context), generation.variant
    # Which edits cover the position that makes the first token, and those that make the others.
    at_first = [edit.positions.resolve(length)[-1] == length - 1 for edit in variant]
    later = [edit.positions.after_prompt for edit in variant]
    probes = [(layer, direction.tobytes()) for layer, direction in generation.probes]
    gated = [index for index, edit in enumerate(variant) if edit.effect.gate]
    async with link.tickets(1) as inboxes:
        ((ticket, inbox),) = inboxes.items()
        watch, place = _Watch(inbox, len(probes) + len(gated)), 0
        stream = link.request(
            generation.context,
            Job(length, pack_edits(variant, hidden), ticket, probes=probes, gated=gated),
            max_tokens=generation.max_tokens,
            stop_token_ids=list(generation.stop_tokens),
            temperature=generation.temperature,
            top_p=generation.top_p,
            top_k=generation.top_k,
            seed=generation.seed,
            logprobs=generation.logprobs or 0,  # always the token's own, which shows a state that has turned NaN
            output_kind=RequestOutputKind.DELTA,
        )
        async with aclosing(stream):
            async for output in stream:
                (new,) = output.outputs
                for token, ranked in zip(new.token_ids, new.logprobs, strict=True):
                    if not watch.has(place):
                        await link.fetch()
                    read = watch.pop(place)
                    readings = [read["probes", index] for index in range(len(probes))]
                    acted = list(later if place else at_first)
                    for index in gated:
                        acted[index] = bool(read["gates", index])
                    logprob = ranked[token].logprob
                    likeliest = sorted(((one, its.logprob) for one, its in ranked.items()), key=lambda pair: -pair[1])
                    finite = all(map(math.isfinite, [logprob, *readings]))
                    shown = None if generation.logprobs is None else logprob
                    emit(Token(token, readings, acted, shown, likeliest[: generation.logprobs or 0], finite))
                    place += 1
        if probes or gated:
            await link.fetch()  # a step that was already under way may have read past the last token


class _Watch:
    """Sorts a request's parts by the token that they belong to."""

    def __init__(self, inbox: list[Part], expected: int) -> None:
        self._inbox = inbox
        self._expected = expected
        self._values: dict[int, dict[tuple[str, int], float]] = defaultdict(dict)

    def has(self, place: int) -> bool:
        while self._inbox:
            part = self._inbox.pop()
            for column, value in zip(part.columns, floats(part.data).tolist(), strict=True):
                self._values[part.place][part.kind, column] = value
        return len(self._values[place]) == self._expected

    def pop(self, place: int) -> dict[tuple[str, int], float]:
        if not self.has(place):
            raise RuntimeError("vLLM's workers did not report a token's readings")
        return self._values.pop(place)
