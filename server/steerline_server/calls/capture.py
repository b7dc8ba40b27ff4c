"""Capture: hidden states, or their projections, top tokens or features, by token or pooled."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import error_context
from steerline_data.layers import model_layers
from steerline_data.sites import Site
from steerline_data.specs import CaptureSpec
from steerline_server import metrics
from steerline_server.calls.common import Backend, Progress, Request, Row, prepare
from steerline_server.calls.lens import check_count, lens_columns
from steerline_server.calls.score import score_table
from steerline_server.calls.windows import positions_in
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.edits.from_steers import check_positions
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.base import Readout
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.readouts.direction_lens import TopTokens
from steerline_server.engines.readouts.sae_reading import SaeReading
from steerline_server.engines.readouts.states import Activations, Features, Projections, StateLens, States, StateValues
from steerline_server.scheduling.chunks import Usage
from steerline_server.tokenization.tokens import Piece

Values = NDArray[np.float32]  # [positions, sites, what is read of each]


@dataclass(frozen=True, slots=True)
class _Part:
    """A prompt, or one window of it, and some of the positions to read in it."""

    row: Row
    piece: Piece
    positions: Sequence[int]
    last: bool  # of the prompt


async def capture(backend: Backend, request: Request, spec: CaptureSpec, usage: Usage) -> AsyncGenerator[Progress]:
    wanted = await asyncio.to_thread(_wanted, backend, request, spec)
    if isinstance(wanted.view, Features) and wanted.view.sae.settings.bos:
        request = replace(request, bos=True)
    pooled = wanted.pooled
    parts = await asyncio.to_thread(list, _parts(backend, request, spec, wanted.position_bytes))
    items = (_item(part, wanted) for part in parts)
    total, weight = 0.0, 0  # of the means of the windows of the prompt at hand
    at = taken = done = 0  # the part at hand, its positions that have come, and the prompts that are finished
    warned = False
    async with aclosing(backend.scheduler.run(items, usage)) as stream:
        async for outputs in stream:
            ready, scored = [], []
            for output in outputs:
                part = parts[at]
                values = part.row.checked(output).of(StateValues).values
                if pooled:
                    total, weight = total + values.astype(float) * len(part.positions), weight + len(part.positions)
                    if part.last:
                        ready.append((part, np.asarray(total / weight, np.float32)))
                        total, weight = 0.0, 0
                else:
                    ready.append((replace(part, positions=part.positions[taken : taken + len(values)]), values))
                taken += len(values)
                if pooled or taken == len(part.positions):
                    at, taken, done = at + 1, 0, done + part.last
                if output.find(ChoiceLogprobs):
                    scored.append((part.row, output))
            scores, warning = score_table(backend, *zip(*scored, strict=True)) if scored else (None, "")
            with metrics.stage("table"):
                table = _table(backend, ready, wanted, spec) if ready else None
            yield Progress(table, done, "" if warned else warning, scores)
            warned |= bool(warning)


def _item(part: _Part, wanted: States) -> Item:
    readouts: list[Readout] = [replace(wanted, positions=part.positions)]
    if part.row.choices and part.last:
        readouts.append(Choices(part.row.choices))
    return Item(part.piece.ids, CaseList([part.row.case]), tuple(readouts))


def _wanted(backend: Backend, request: Request, spec: CaptureSpec) -> States:
    """But for the positions."""
    model, resolver, pooled = backend.model, request.resolver, spec.pool is not None
    if spec.sae_name:
        model.require("features")
        sae = resolver.sae(spec.sae_name)
        return States((Site(sae.layer, sae.site),), (), Features(sae), pooled)
    if spec.lens:
        check_count(backend, spec.lens)
    sites = tuple(model.site(layer, spec.site, spec.heads) for layer in model_layers(spec.layers, model.layers))
    if spec.lens:
        return States(sites, (), StateLens(spec.lens), pooled)
    if not spec.project:
        return States(sites, (), Activations(model.width(sites[0])), pooled)
    with error_context("project"):
        directions = np.array([[resolver.probe(name, site) for name in spec.project] for site in sites])
    return States(tuple(site.whole for site in sites), (), Projections(directions), pooled)


def _parts(backend: Backend, request: Request, spec: CaptureSpec, position_bytes: int) -> Iterator[_Part]:
    scored = bool(request.choices) or any(prompt.choices for prompt in request.prompts)
    # More states than the result budget lets one item have are read in several passes.
    most = 1 << 62 if spec.pool else max(backend.scheduler.results.largest_item // position_bytes, 1)
    for row in prepare(backend, request, need_choices=scored, windowed=spec.window is not None):
        with error_context(str(row)):
            pieces = [Piece(row.context)] if spec.window is None else backend.tokenizer.pieces(row.context, spec.window)
            where = row.bound(spec.parsed_positions())
            chosen = [(piece, positions) for piece in pieces if (positions := positions_in(piece, where))]
            for piece, positions in chosen:
                if spec.window is not None:
                    check_positions(row.case, len(piece.ids), continued=False)
                size = position_bytes * (1 if spec.pool else len(positions))
                backend.limits.check("capture_bytes", size, "bytes of states", "read fewer layers or use a window")
        cut = [(piece, its[at : at + most]) for piece, its in chosen for at in range(0, len(its), most)]
        yield from (_Part(row, *one, last=one is cut[-1]) for one in cut)


def _table(backend: Backend, ready: list[tuple[_Part, Values]], wanted: States, spec: CaptureSpec) -> pa.Table:
    sites = wanted.sites
    states = ready[0][1] if len(ready) == 1 else np.concatenate([states for _, states in ready])
    per_site = len(spec.project) or 1
    per_token = len(sites) * per_site
    owner = np.repeat(np.arange(len(ready)), [len(states) * per_token for _, states in ready])
    position = token_id = pa.nulls(len(owner), pa.int32())
    if not spec.pool:
        places = [(part.piece.offset + at, part.piece.ids[at]) for part, _ in ready for at in part.positions]
        position, token_id = np.array(places, np.int32).T.repeat(per_token, axis=1)
    elif not spec.parsed_positions().names_position_0:
        # A mean that took the attention sink in by a span is mostly the sink. Position 0 marks it, for `fit`.
        with_sink = np.array([part.piece.offset + part.positions[0] == 0 for part, _ in ready])
        position = pa.array(np.zeros(len(owner), np.int32), mask=~with_sink[owner])
    columns = [
        np.array([part.row.number for part, _ in ready])[owner],
        pa.array([part.row.id for part, _ in ready]).take(owner),
        np.tile(np.repeat(np.array([site.layer for site in sites], np.int32), per_site), len(states)),
        position,
        token_id,
    ]
    flat, site = states.reshape(-1, states.shape[2]), pa.repeat(sites[0].component, len(owner))
    if spec.project:
        names = pa.array(spec.project).take(np.arange(len(owner)) % per_site)
        return pa.table([*columns, names, flat.ravel(), site], schema=schemas.PROJECTIONS)
    if isinstance(wanted.view, StateLens):
        return pa.table(
            [*columns, *lens_columns(backend, TopTokens.from_columns(flat)), site], schema=schemas.STATE_LENS
        )
    if isinstance(wanted.view, Features):
        reading = SaeReading.of(flat)
        active = _active_features(reading.activations)
        distances = reading.squared_error, reading.squared_deviation
        return pa.table([*columns, *active, site, *distances], schema=schemas.FEATURES)
    activation = pa.FixedSizeListArray.from_arrays(flat.ravel(), flat.shape[1])
    return pa.table([*columns, activation, site], schema=schemas.activations(flat.shape[1]))


def _active_features(activations: NDArray[np.float32]) -> list[pa.ListArray]:
    """From [states, features] to each state's active features and their activations, the strongest first."""
    states, features = np.nonzero(activations)
    strengths = activations[states, features]
    order = np.lexsort((-strengths, states))
    offsets = states.searchsorted(np.arange(len(activations) + 1)).astype(np.int32)
    return [pa.ListArray.from_arrays(offsets, values[order]) for values in (features.astype(np.int32), strengths)]
