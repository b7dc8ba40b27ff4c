"""Capture: hidden states, or their projections, top tokens or features, by token or pooled."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np

from steerline_data.errors import error_context
from steerline_data.specs import CaptureSpec
from steerline_server import metrics
from steerline_server.calls.capture_tables import Reading, Values, capture_table
from steerline_server.calls.common import Backend, NextRows, Request
from steerline_server.calls.lens import check_count
from steerline_server.calls.prompts import CheckedPrompt, check_prompts
from steerline_server.calls.score import score_results
from steerline_server.calls.windows import positions_in
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.edits.from_steers import check_positions
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.base import Readout
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.readouts.states import Activations, Features, Projections, StateLens, States, StateValues
from steerline_server.scheduling.chunks import Usage
from steerline_server.tokenization.tokens import Piece


@dataclass(frozen=True, slots=True)
class _Excerpt:
    """One item's work: a prompt or one window of it, and some of the positions to read there."""

    prompt: CheckedPrompt
    piece: Piece
    positions: Sequence[int]
    is_last: bool = False  # of the prompt's


async def capture(backend: Backend, spec: CaptureSpec, request: Request, usage: Usage) -> AsyncGenerator[NextRows]:
    readout = await asyncio.to_thread(_readout, backend, spec, request)
    excerpts = await asyncio.to_thread(_excerpts, backend, spec, request, readout)
    collector = _Collector(excerpts, readout.pooled)
    warned = False
    async with aclosing(backend.scheduler.run((_item(excerpt, readout) for excerpt in excerpts), usage)) as stream:
        async for outputs in stream:
            readings = []
            scored_prompts = []
            scored_outputs = []
            for output in outputs:
                if output.find(ChoiceLogprobs):
                    scored_prompts.append(collector.prompt_at_hand)
                    scored_outputs.append(output)
                if reading := collector.add(output):
                    readings.append(reading)
            with metrics.stage("table"):
                table = capture_table(backend, spec, readout, readings) if readings else None
            results = NextRows(table, collector.prompts_done)
            if scored_prompts:
                scored = score_results(backend, scored_prompts, scored_outputs)
                results = replace(results, scores=scored.table, warning="" if warned else scored.warning)
                warned = warned or bool(scored.warning)
            yield results


class _Collector:
    """Takes the outputs in order. A long excerpt comes as several, and a mean may take several excerpts."""

    def __init__(self, excerpts: Sequence[_Excerpt], pooled: bool) -> None:
        self._excerpts = excerpts
        self._pooled = pooled
        self._excerpts_done = 0
        self._positions_done = 0  # of the excerpt at hand
        self.prompts_done = 0
        # For the mean of the prompt at hand: the sum over the positions of its excerpts so far, and their number.
        self._sum = np.zeros(())
        self._summed = 0

    @property
    def prompt_at_hand(self) -> CheckedPrompt:
        return self._excerpts[self._excerpts_done].prompt

    def add(self, output: Output) -> Reading | None:
        """Returns what can go into the table, unless the output is a part of a mean that is not yet whole."""
        excerpt = self._excerpts[self._excerpts_done]
        values = excerpt.prompt.checked(output).of(StateValues).values
        if self._pooled:
            self._finish(excerpt)
            return self._add_to_mean(excerpt, values)
        positions = excerpt.positions[self._positions_done : self._positions_done + len(values)]
        self._positions_done += len(values)
        if self._positions_done == len(excerpt.positions):
            self._finish(excerpt)
        return Reading(excerpt.prompt, excerpt.piece, positions, values)

    def _finish(self, excerpt: _Excerpt) -> None:
        self._excerpts_done += 1
        self._positions_done = 0
        if excerpt.is_last:
            self.prompts_done += 1

    def _add_to_mean(self, excerpt: _Excerpt, excerpt_mean: Values) -> Reading | None:
        self._sum = self._sum + excerpt_mean.astype(float) * len(excerpt.positions)
        self._summed += len(excerpt.positions)
        if not excerpt.is_last:
            return None
        mean = np.asarray(self._sum / self._summed, np.float32)
        self._sum = np.zeros(())
        self._summed = 0
        return Reading(excerpt.prompt, excerpt.piece, excerpt.positions, mean)


def _readout(backend: Backend, spec: CaptureSpec, request: Request) -> States:
    """Returns what to read of each state. Its positions are left empty, for each excerpt to fill in."""
    model = backend.model
    pooled = spec.pool is not None
    if spec.sae_name:
        model.require("features")
        sae = request.resolver.sae(spec.sae_name)
        return States((sae.layer_site,), (), Features(sae), pooled)
    if spec.lens:
        check_count(backend, spec.lens)
    sites = model.sites(spec.layers, spec.site, spec.heads)
    model.check_alike(sites, model.shape_of)  # since a table's states are of one shape
    if spec.lens:
        return States(sites, (), StateLens(spec.lens), pooled)
    if not spec.project:
        return States(sites, (), Activations(model.width(sites[0])), pooled)
    with error_context("project"):
        directions = np.array([[request.resolver.probe(name, site) for name in spec.project] for site in sites])
    return States(tuple(site.whole for site in sites), (), Projections(directions), pooled)


def _excerpts(backend: Backend, spec: CaptureSpec, request: Request, readout: States) -> list[_Excerpt]:
    excerpts: list[_Excerpt] = []
    for prompt in check_prompts(backend, spec, request):
        with error_context(str(prompt)):
            excerpts += _excerpts_of(backend, spec, prompt, readout)
        excerpts[-1] = replace(excerpts[-1], is_last=True)
    return excerpts


def _excerpts_of(backend: Backend, spec: CaptureSpec, prompt: CheckedPrompt, readout: States) -> Iterator[_Excerpt]:
    """Yields at least one excerpt. More states than the result budget lets one item have are read in several."""
    chosen = spec.parsed_positions().bound(prompt.spans)
    most_positions = max(backend.scheduler.results.largest_item // readout.position_bytes, 1)
    for piece in backend.tokenizer.pieces(prompt.context, spec.window):
        positions = positions_in(piece, chosen)
        if not positions:
            continue
        if spec.window is not None:
            check_positions(prompt.case, len(piece.ids), continued=False)
        size = readout.position_bytes if readout.pooled else readout.position_bytes * len(positions)
        backend.limits.check("capture_bytes", size, "bytes of states", "read fewer layers or use a window")
        step = len(positions) if readout.pooled else most_positions
        for start in range(0, len(positions), step):
            yield _Excerpt(prompt, piece, positions[start : start + step])


def _item(excerpt: _Excerpt, readout: States) -> Item:
    readouts: list[Readout] = [replace(readout, positions=excerpt.positions)]
    if excerpt.prompt.choices and excerpt.is_last:
        readouts.append(Choices(excerpt.prompt.choices))
    return Item(excerpt.piece.ids, CaseList([excerpt.prompt.case]), tuple(readouts))
