"""Capture: hidden states, or their projections, by token or pooled."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import about
from steerline_data.layers import model_layers
from steerline_data.positions import parse_positions
from steerline_data.reading import Reading
from steerline_server.calls.common import Backend, Progress, Request, Row, check_positions, prepare
from steerline_server.calls.score import score_table
from steerline_server.calls.tokens import Piece
from steerline_server.engines.base import Item, Read
from steerline_server.scheduler import Usage

States = NDArray[np.float32]  # [positions, layers, hidden or vectors]


@dataclass(frozen=True)
class _Part:
    """A prompt, or one window of it, and the positions to read in it."""

    row: Row
    piece: Piece
    positions: Sequence[int]
    last: bool


async def capture(backend: Backend, request: Request, reading: Reading, usage: Usage) -> AsyncGenerator[Progress]:
    layers = model_layers(reading.layers, backend.model.layers)
    directions = None
    if reading.project:
        with about("project"):
            directions = np.array(
                [[request.scope.unit(name, layer)[0] for name in reading.project] for layer in layers]
            )
    parts = await asyncio.to_thread(list, _parts(backend, request, reading))
    pooled = reading.pool is not None
    largest = max(parts, key=lambda part: len(part.positions))
    with about(str(largest.row)):
        size = (
            4 * len(layers) * (1 if pooled else len(largest.positions)) * (len(reading.project) or backend.model.hidden)
        )
        backend.limits.check("capture_bytes", size, "bytes of states", "read fewer layers or use a window")
    items = (
        Item(part.piece.ids, [part.row.variant], part.row.choices, Read(layers, part.positions, pooled, directions))
        for part in parts
    )
    upcoming = iter(parts)
    means: list[tuple[States, int]] = []  # of the windows of the prompt at hand
    done = 0
    async with aclosing(backend.scheduler.run(items, usage)) as stream:
        async for outputs in stream:
            batch = [next(upcoming) for _ in outputs]
            ready = []
            for part, output in zip(batch, outputs, strict=True):
                states = part.row.checked(output).states
                assert states is not None
                if not pooled:
                    ready.append((part, states))
                    continue
                means.append((states, len(part.positions)))
                if part.last:
                    windows, weights = zip(*means, strict=True)
                    ready.append((part, np.average(np.array(windows), 0, weights).astype(np.float32)))
                    means = []
            done += sum(part.last for part in batch)
            scores, warning = None, ""
            if batch[0].row.choices:
                scores, warning = score_table(backend, [part.row for part in batch], outputs)
            yield Progress(_table(ready, layers, reading) if ready else None, done, warning, scores)


def _parts(backend: Backend, request: Request, reading: Reading) -> Iterator[_Part]:
    scored = bool(request.choices) or any(prompt.choices for prompt in request.prompts)
    for row in prepare(backend, request, need_choices=scored, windowed=reading.window is not None):
        with about(str(row)):
            pieces = [Piece(row.context)]
            if reading.window is not None:
                pieces = backend.tokenizer.pieces(row.context, reading.window)
            chosen = [(piece, positions) for piece in pieces if (positions := _positions(piece, reading))]
            for piece, _ in chosen:
                check_positions(row.variant, len(piece.ids))
        for piece, positions in chosen:
            yield _Part(row, piece, positions, last=piece is chosen[-1][0])


def _positions(piece: Piece, reading: Reading) -> list[int]:
    positions, length, pooled = parse_positions(reading.where), len(piece.ids), bool(reading.pool)
    if not piece.start:
        return positions.resolve(length, pooled)
    # The prompt's last piece may be too short for some of the positions, or for all.
    positions = replace(positions, indices=(0, *(index for index in positions.indices if -length <= index < length)))
    return positions.resolve(length, pooled)[piece.start :]


def _table(ready: list[tuple[_Part, States]], layers: Sequence[int], reading: Reading) -> pa.Table:
    states = np.concatenate([states for _, states in ready])
    per_layer = len(reading.project) or 1
    per_token = len(layers) * per_layer
    owner = np.repeat(np.arange(len(ready)), [len(states) * per_token for _, states in ready])
    position = token_id = pa.nulls(len(owner), pa.int32())
    if not reading.pool:
        places = [(part.piece.offset + at, part.piece.ids[at]) for part, _ in ready for at in part.positions]
        position, token_id = np.array(places, np.int32).T.repeat(per_token, axis=1)
    columns = [
        np.array([part.row.number for part, _ in ready])[owner],
        pa.array([part.row.id for part, _ in ready]).take(owner),
        np.tile(np.repeat(np.array(layers, np.int32), per_layer), len(states)),
        position,
        token_id,
    ]
    if reading.project:
        names = pa.array(reading.project).take(np.arange(len(owner)) % per_layer)
        return pa.table([*columns, names, states.ravel()], schema=schemas.PROJECTIONS)
    activation = pa.FixedSizeListArray.from_arrays(states.ravel(), states.shape[2])
    return pa.table([*columns, activation], schema=schemas.activations(states.shape[2]))
