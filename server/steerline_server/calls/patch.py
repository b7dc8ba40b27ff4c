"""Patch: each prompt's scores with its source's states put in, one cell of a grid at a time."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import SteerlineError, error_context
from steerline_data.specs import PatchSpec
from steerline_server.calls.cases import CaseRun, run_cases
from steerline_server.calls.common import Backend, Progress, Request, key_columns, prepare, row_name
from steerline_server.calls.noise import Noise, push_effects_column
from steerline_server.calls.patch_grid import PatchGrid
from steerline_server.calls.score import Scores, low_mass_warning, score_columns
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.readouts.states import StateValues
from steerline_server.scheduling.chunks import Usage

_ROW_BYTES = 128  # of the table, less its id and what it has for each choice


class _SourceRun(NamedTuple):
    scores: ChoiceLogprobs
    states: NDArray[np.float32] | None  # [positions, layers, width]; None if no patch would change anything


class _Patched(NamedTuple):
    """For one pair: its prompt, its source, and then each cell."""

    output: Output
    noise: Noise | None


async def patch(backend: Backend, request: Request, spec: PatchSpec, usage: Usage) -> AsyncGenerator[Progress]:
    backend.model.require("patch")
    grids = await asyncio.to_thread(_grids, backend, request, spec)
    done, warned, results = 0, False, backend.scheduler.results
    for group in _groups(grids, results.chunk_bytes()):
        # The sources' states are gone before any row is sent, so a caller that stalls holds none.
        async with backend.patching:
            patched = await _run(backend, group, usage)
        for grid, (output, noise) in zip(group, patched, strict=True):
            row, scores, cells = grid.row, Scores.of(grid.row, output), grid.columns(backend.tokenizer.text)
            if not warned and (warning := low_mass_warning(backend, row, output, scores)):
                warned = True
                yield Progress(None, done, warning)
            columns = key_columns([row], len(cells)) | dict(zip(cells.column_names, cells.columns, strict=True))
            table = pa.table(columns | score_columns([scores]), schemas.PATCH)
            if noise is not None:
                effects = [one.log_odds - scores.log_odds for one in scores.pushed(noise.logprobs, values=None)]
                table = table.append_column(schemas.PUSH_EFFECTS, push_effects_column(np.stack(effects, axis=1)))
            step = max(results.message_bytes() // (_ROW_BYTES + len(row.id) + 16 * len(row.choices)), 1)
            for start in range(0, len(table), step):
                done += start + step >= len(table)
                yield Progress(table.slice(start, step), done)


async def _run(backend: Backend, grids: Sequence[PatchGrid], usage: Usage) -> list[_Patched]:
    sources = await _run_sources(backend, grids, usage)
    made = await asyncio.to_thread(list, (g.item(one.states) for g, one in zip(grids, sources, strict=True)))
    items = [work.item for work in made]
    pushes = [work.pushes for work in made]
    runs: list[list[CaseRun]] = [[] for _ in grids]
    async with aclosing(run_cases(backend, items, pushes, usage)) as patched:
        async for ready in patched:
            for run in ready:
                runs[run.item].append(run)
    return [_in_rows(own, source, work.case_of_cell) for own, source, work in zip(runs, sources, made, strict=True)]


async def _run_sources(backend: Backend, grids: Sequence[PatchGrid], usage: Usage) -> list[_SourceRun]:
    sources: list[_SourceRun] = []
    parts = []  # of the states of the source at hand, whose scores come with the last part
    async with aclosing(backend.scheduler.run((grid.source_item() for grid in grids), usage)) as stream:
        async for outputs in stream:
            for output in outputs:
                with error_context("its source"):
                    grids[len(sources)].row.checked(output)
                if states := output.find(StateValues):
                    parts.append(states.values)
                if scores := output.find(ChoiceLogprobs):
                    sources.append(_SourceRun(scores, np.concatenate(parts) if parts else None))
                    parts = []
    return sources


def _in_rows(runs: Sequence[CaseRun], source: _SourceRun, case_of_cell: list[int]) -> _Patched:
    case_of_row = [0, 0, *case_of_cell]  # the source's row starts as a copy of the prompt's
    own = ChoiceLogprobs.joined([run.output.of(ChoiceLogprobs) for run in runs])
    logprobs = own.logprobs[case_of_row]
    logprobs[1] = source.scores.logprobs[0]
    noises = [run.noise.logprobs for run in runs if run.noise is not None]
    noise = Noise(np.concatenate(noises)[case_of_row], kl=None) if noises else None
    return _Patched(Output((ChoiceLogprobs(logprobs, kl=None, top_token=own.top_token),)), noise)


def _grids(backend: Backend, request: Request, spec: PatchSpec) -> list[PatchGrid]:
    sources = []
    for number, prompt in zip(request.rows, request.prompts, strict=True):
        with error_context(row_name(number, prompt.id)):
            if prompt.source is None:
                raise SteerlineError("it has no source to take states from")
            sources.append(prompt.source_as_run())
    rows = list(prepare(backend, request, need_choices=True))
    with error_context("the source"):
        theirs = list(prepare(backend, replace(request, prompts=sources), need_choices=True))
    grids = []
    for row, source in zip(rows, theirs, strict=True):
        request.check_cancelled()
        with error_context(str(row)):
            grids.append(grid := PatchGrid(backend.model, spec, row, source))
            backend.limits.check("sweep_grid", grid.count, "cells", "patch fewer layers, heads or positions")
            backend.limits.check("patch_bytes", grid.state_bytes, "bytes of states", "patch fewer layers or positions")
    return grids


def _groups(grids: Sequence[PatchGrid], room: int) -> Iterator[Sequence[PatchGrid]]:
    start, held, cells = 0, 0, 0
    for index, grid in enumerate(grids):
        size = grid.state_bytes + 8 * grid.count * len(grid.row.choices)
        if index > start and (held + size > room or cells + grid.count > 1 << 13):
            yield grids[start:index]
            start, held, cells = index, 0, 0
        held, cells = held + size, cells + grid.count
    yield grids[start:]
