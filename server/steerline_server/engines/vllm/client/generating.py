"""A generation as a vLLM request, with each token matched to what the workers read for it."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import replace

from vllm.logprobs import Logprob
from vllm.sampling_params import RequestOutputKind

from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.generation import Generation, MonitorDirection, Monitored, SampledToken
from steerline_server.engines.vllm.client.engine_client import EngineClient
from steerline_server.engines.vllm.packing import CasePacker
from steerline_server.engines.vllm.payloads import PackedMonitor, ReportKind, WorkerReport, floats


async def run_generation(
    client: EngineClient, generation: Generation, packer: CasePacker, emit: Callable[[SampledToken], None]
) -> None:
    """Runs the generation to its end, and calls `emit` with each token."""
    sample = generation.sample
    monitors = [_packed(monitor) for monitor in sample.monitors]
    gated = [index for index, edit in enumerate(generation.case) if edit.gate]
    steering = packer.instructions(generation.case, len(generation.prompt))
    assert not steering.patches  # so an edit has the same index there as in the case
    inbox: list[WorkerReport] = []
    async with client.tickets([inbox]) as [ticket]:
        tokens = _TokenAssembler(generation, gated, inbox)
        stream = client.request(
            generation.prompt,
            replace(steering, ticket=ticket, monitors=monitors, gated=gated),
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
                [delta] = output.outputs
                for token, candidates in zip(delta.token_ids, delta.logprobs, strict=True):
                    if not tokens.next_is_reported():
                        await client.fetch()
                    emit(tokens.assemble_next(token, candidates))
        if monitors or gated:
            await client.fetch()  # a step that was already under way may have read past the last token


def _packed(monitor: Monitored) -> PackedMonitor:
    assert isinstance(monitor, MonitorDirection)  # this engine lacks the readout "features"
    return PackedMonitor(monitor.site, monitor.direction.tobytes())


class _TokenAssembler:
    """Joins each of a generation's tokens, in order, to what the workers report of its monitors and gates."""

    def __init__(self, generation: Generation, gated: list[int], inbox: list[WorkerReport]) -> None:
        self._sample = generation.sample
        self._gated = gated
        self._inbox = inbox
        self._next_index = 0  # among the generated tokens
        # For each generated token, by its index: the value of each column of each kind of report.
        self._reported: dict[int, dict[tuple[ReportKind, int], float]] = defaultdict(dict)

        # For each edit: whether it covers the position that makes the first token, and those that make the others.
        length = len(generation.prompt)
        coverage = cover(generation.case, length)
        edit_indices = range(len(generation.case))
        self._covers_first = [index in coverage.at(length - 1) for index in edit_indices]
        self._covers_later = [index in coverage.at(length) for index in edit_indices]

    def next_is_reported(self) -> bool:
        """Empties the inbox, and returns whether every monitor and gate of the next token has come."""
        while self._inbox:
            report = self._inbox.pop()
            for column, value in zip(report.columns, floats(report.data).tolist(), strict=True):
                self._reported[report.start][report.kind, column] = value
        return len(self._reported[self._next_index]) == len(self._sample.monitors) + len(self._gated)

    def assemble_next(self, token: int, candidates: Mapping[int, Logprob]) -> SampledToken:
        """Returns the next token. `candidates` are the top tokens and this one, by their ids."""
        if not self.next_is_reported():
            raise RuntimeError("vLLM's workers did not report a token's readings")
        reported = self._reported.pop(self._next_index)
        acted = list(self._covers_first if self._next_index == 0 else self._covers_later)
        self._next_index += 1

        for index in self._gated:
            if acted[index]:  # otherwise no hook has set the flag
                acted[index] = bool(reported["gates", index])
        readings = [reported["monitors", index] for index in range(len(self._sample.monitors))]
        logprob = candidates[token].logprob
        finite = all(map(math.isfinite, [logprob, *readings]))
        if self._sample.logprobs is None:
            return SampledToken(token, readings, acted, logprob=None, top_tokens=[], finite=finite)
        ranked = sorted(candidates, key=lambda id: -candidates[id].logprob)
        top_tokens = [(id, candidates[id].logprob) for id in ranked[: self._sample.logprobs]]
        return SampledToken(token, readings, acted, logprob, top_tokens, finite)
