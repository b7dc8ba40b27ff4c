"""A generation as a vLLM request, with each token matched to what the workers read for it."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing

from vllm.sampling_params import RequestOutputKind

from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.generation import Generation, SampledToken
from steerline_server.engines.vllm.client.engine_client import EngineClient
from steerline_server.engines.vllm.payloads import Job, Part, floats, pack_edits


async def run_generation(
    client: EngineClient, generation: Generation, hidden: int, emit: Callable[[SampledToken], None]
) -> None:
    length, case, sample = len(generation.prompt), generation.case, generation.sample
    # Which edits cover the position that makes the first token, and those that make the others.
    at_first, later = (
        [index in cover(case, length).at(at) for index in range(len(case))] for at in (length - 1, length)
    )
    probes = [(site.layer, direction.tobytes()) for site, direction in sample.monitors]
    gated = [index for index, edit in enumerate(case) if edit.gate]
    async with client.tickets(1) as inboxes:
        ((ticket, inbox),) = inboxes.items()
        arrived, place = _Readings(inbox, len(probes) + len(gated)), 0
        stream = client.request(
            generation.prompt,
            Job(length, pack_edits(case, hidden), ticket, probes=probes, gated=gated),
            max_tokens=generation.max_tokens,
            stop_token_ids=list(generation.stop_tokens),
            temperature=sample.temperature,
            top_p=sample.top_p,
            top_k=sample.top_k,
            seed=sample.seed,
            min_p=sample.min_p,
            repetition_penalty=sample.penalties.repetition,
            presence_penalty=sample.penalties.presence,
            frequency_penalty=sample.penalties.frequency,
            logprobs=sample.logprobs or 0,  # always the token's own, which shows a state that has turned NaN
            output_kind=RequestOutputKind.DELTA,
        )
        async with aclosing(stream):
            async for output in stream:
                (new,) = output.outputs
                for token, ranked in zip(new.token_ids, new.logprobs, strict=True):
                    if not arrived.has(place):
                        await client.fetch()
                    read = arrived.pop(place)
                    readings = [read["probes", index] for index in range(len(probes))]
                    acted = list(later if place else at_first)
                    for index in gated:
                        acted[index] = bool(read["gates", index])
                    logprob = ranked[token].logprob
                    top = sorted(((one, its.logprob) for one, its in ranked.items()), key=lambda pair: -pair[1])
                    finite = all(map(math.isfinite, [logprob, *readings]))
                    shown = None if sample.logprobs is None else logprob
                    emit(SampledToken(token, readings, acted, shown, top[: sample.logprobs or 0], finite))
                    place += 1
        if probes or gated:
            await client.fetch()  # a step that was already under way may have read past the last token


class _Readings:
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
