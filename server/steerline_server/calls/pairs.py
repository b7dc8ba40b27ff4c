"""Prompts with their sources, as a patch and a circuit take them."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from steerline_data.errors import SteerlineError, error_context
from steerline_data.patching import check_equally_long
from steerline_data.specs import PairSpec
from steerline_server.calls.common import Backend, Request, prompt_name
from steerline_server.calls.prompts import CheckedPrompt, check_prompts
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.attribution import Pair, PairReadout, ScoredPrompt
from steerline_server.engines.tokens import common_prefix
from steerline_server.scheduling.chunks import Usage


class CheckedPair(NamedTuple):
    prompt: CheckedPrompt
    source: CheckedPrompt

    def shared_start(self, model: ModelInfo) -> int:
        """Counts the tokens that both runs start with, steered alike."""
        if model.rope_switch:  # a state may then depend on the length of what follows it
            return 0
        prompt, source = self
        in_prompt = cover(prompt.case, len(prompt.context))
        in_source = cover(source.case, len(source.context))
        changes = (*in_prompt.starts, *in_source.starts)  # the positions at which other edits begin to act
        steered_unlike = [position for position in changes if in_prompt.at(position) != in_source.at(position)]
        return min([common_prefix(prompt.context, source.context), *steered_unlike])

    def check_side_by_side(self, subject: str) -> None:
        """Refuses a pair for something, named by `subject`, that takes each token's state from both runs."""
        check_equally_long(len(self.prompt.context), len(self.source.context), subject)
        if [choice[:-1] for choice in self.prompt.choices] != [choice[:-1] for choice in self.source.choices]:
            raise SteerlineError(
                f"its choices are other tokens after its source, and {subject} compares the two token by token; "
                "let both end with the same word"
            )

    def for_gradients(self, start: int, values: Sequence[float] | None = None) -> Pair:
        """Returns the pair as the differentiable pass takes it. Nothing that it needs lies before `start`."""
        prompt, source = (ScoredPrompt(run.context, run.case, run.choices) for run in self)
        return Pair(prompt, source, min(start, len(prompt.tokens) - 1, len(source.tokens) - 1), values)


def check_pairs(backend: Backend, spec: PairSpec, request: Request) -> list[CheckedPair]:
    given_sources = []
    for row, given in zip(request.rows, request.prompts, strict=True):
        with error_context(prompt_name(row, given.id)):
            if given.source is None:
                raise SteerlineError("it has no source to take states from")
            given_sources.append(given.source_as_run())
    prompts = check_prompts(backend, spec, request)
    with error_context("the source"):
        sources = check_prompts(backend, spec, replace(request, prompts=given_sources))
    return list(map(CheckedPair, prompts, sources))


def check_can_differentiate(backend: Backend, readout: PairReadout) -> None:
    for scored in (readout.pair.prompt, readout.pair.source):
        shortest = len(scored.tokens)
        longest = shortest + max(map(len, scored.continuations))
        if backend.model.is_past_rope_switch(shortest) != backend.model.is_past_rope_switch(longest):
            raise SteerlineError(
                f"its choices reach past the {backend.model.rope_switch} tokens at which this model's rotary embedding "
                "changes; use the method 'exact'"
            )
    backend.scheduler.engine.check_gradient_fits(readout)


def item_of(readout: PairReadout) -> Item:
    prompt = readout.pair.prompt
    return Item(prompt.tokens, CaseList([prompt.case]), (readout,))


async def run_pairs(
    backend: Backend, prompts: Sequence[CheckedPrompt], readouts: Sequence[PairReadout], usage: Usage
) -> AsyncGenerator[tuple[int, Output]]:
    """Yields each pair's place in the call with its output, which is finite, in order."""
    place = 0
    async with aclosing(backend.scheduler.run(map(item_of, readouts), usage)) as stream:
        async for outputs in stream:
            for output in outputs:
                yield place, prompts[place].checked(output)
                place += 1
