"""Sweep: every prompt under every single steer of a grid, and unsteered."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import SteerlineError, about
from steerline_data.layers import model_layers
from steerline_data.steer import Steer
from steerline_server.calls.common import Backend, Progress, Request, Row, check_positions, prepare
from steerline_server.calls.score import Scores, low_mass_warning
from steerline_server.calls.steers import make_edit
from steerline_server.costs import sweep_groups, variant_runs
from steerline_server.engines.base import Item, Variant
from steerline_server.scheduler import Usage


@dataclass(frozen=True)
class Grid:
    vectors: Sequence[str]
    layers: Sequence[int]  # empty for the layers at which each vector has a row
    alphas: Sequence[float]
    op: str
    scale: str
    positions: str
    logprobs: bool


async def sweep(backend: Backend, request: Request, grid: Grid, usage: Usage) -> AsyncGenerator[Progress]:
    variants, labels = await asyncio.to_thread(_variants, backend, request, grid)
    rows = await asyncio.to_thread(_rows, backend, request, variants[-1])
    whole = [Item(row.context, variants, row.choices, logits_suffice=not grid.logprobs) for row in rows]
    budget = backend.scheduler.budget
    sent: deque[tuple[int, slice]] = deque()  # each item's prompt and variants

    def items() -> Iterator[list[Item]]:
        for group in sweep_groups(whole, budget):
            for run in variant_runs(whole[group.start : group.stop], backend.model.layers, budget):
                sent.extend((index, run) for index in group)
                yield [replace(whole[index], variants=variants[run]) for index in group]

    done = 0
    held: dict[int, list[pa.Table]] = defaultdict(list)  # until the prompts before theirs are done
    finished: set[int] = set()
    async with aclosing(backend.scheduler.run(items(), usage)) as stream:
        async for outputs in stream:
            warning = ""
            for output in outputs:
                index, run = sent.popleft()
                row, scores = rows[index], Scores.of(rows[index], output)
                hidden = (np.arange(run.start, run.stop) > 0) & (not grid.logprobs)
                held[index].append(_table(row, labels[run], scores, hidden))
                if run.start == 0:
                    warning = warning or low_mass_warning(backend, row, output, scores)
                if run.stop == len(variants):
                    finished.add(index)
            tables = held.pop(done, [])
            while done in finished:
                done += 1
                tables += held.pop(done, [])
            yield Progress(pa.concat_tables(tables).combine_chunks() if tables else None, done, warning)


def _variants(backend: Backend, request: Request, grid: Grid) -> tuple[list[Variant], pa.Table]:
    """The baseline and the grid's steers, and the columns that describe them."""
    for name, members in (("vectors", grid.vectors), ("alphas", grid.alphas)):
        if not members or len(set(members)) < len(members):
            raise SteerlineError(f"{name} must list one or more, each once, not {list(members)}")
    layers = {
        name: model_layers(grid.layers, backend.model.layers) if grid.layers else request.scope.owner(name).layers(name)
        for name in grid.vectors
    }
    if empty := [name for name in layers if not layers[name]]:
        raise SteerlineError(f"vector {empty[0]!r} is zero at every layer")
    size = sum(map(len, layers.values())) * len(grid.alphas)
    backend.limits.check("sweep_grid", size, "steers in the grid", "split it")
    variants: list[Variant] = [()]
    labels: list[dict[str, object]] = [{}]
    for name in grid.vectors:
        steers = [
            Steer(name, "all", op=grid.op, alpha=a, scale=grid.scale, positions=grid.positions) for a in grid.alphas
        ]
        for layer in layers[name]:
            for steer in steers:
                variants.append((make_edit(steer, layer, request.scope),))
                labels.append(
                    {"vector": name, "layer": layer, "op": grid.op, "scale": grid.scale, "alpha": steer.alpha}
                )
    return variants, pa.Table.from_pylist(labels, pa.schema([schemas.SWEEP.field(name) for name in labels[-1]]))


def _rows(backend: Backend, request: Request, sample: Variant) -> list[Row]:
    rows = list(prepare(backend, request, need_choices=True))
    for row in rows:
        with about(str(row)):
            if row.variant:
                raise SteerlineError("a sweep's prompts cannot have steers of their own")
            check_positions(sample, len(row.context))
    return rows


def _table(row: Row, labels: pa.Table, scores: Scores, hidden: NDArray[np.bool_]) -> pa.Table:
    count, choices = scores.probs.shape
    offsets = pa.array(np.arange(count + 1, dtype=np.int32) * choices)
    shown = np.concatenate([[0], np.cumsum(~hidden)]).astype(np.int32) * choices
    columns = {
        "row": np.full(count, row.number),
        "id": pa.repeat(row.id, count),
        **{name: labels[name] for name in labels.column_names},
        "probs": pa.ListArray.from_arrays(offsets, scores.probs.ravel()),
        "expected": pa.nulls(count, pa.float64()) if scores.expected is None else scores.expected,
        "logprobs": pa.ListArray.from_arrays(shown, scores.logprobs[~hidden].ravel(), mask=pa.array(hidden)),
        "mass": pa.array(scores.mass, mask=hidden),
    }
    return pa.table(columns, schemas.SWEEP)
