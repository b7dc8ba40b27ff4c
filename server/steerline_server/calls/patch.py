"""Patch: each prompt's scores with its source's states put in, one point of a grid at a time."""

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
from steerline_server.calls.common import Backend, NextRows, Request, prompt_name
from steerline_server.calls.noise import Noise, push_effects_column
from steerline_server.calls.patch_grid import PatchGrid, PatchWork
from steerline_server.calls.prompts import check_prompts, key_columns
from steerline_server.calls.score import Scores, low_mass_warning, score_columns, score_row_bytes
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.readouts.states import StateValues
from steerline_server.scheduling.chunks import Usage

_MOST_POINTS_AT_ONCE = 1 << 13
_SOURCE_ROW = 1  # of a pair's table; its prompt's own run comes first


class _SourceRun(NamedTuple):
    scores: ChoiceLogprobs
    states: NDArray[np.float32] | None  # [positions, layers, width]; None if no patch would change anything


class _Patched(NamedTuple):
    """One pair's results, with a case for each row of its table: its prompt, its source, and then each point."""

    output: Output
    noise: Noise | None


async def patch(backend: Backend, spec: PatchSpec, request: Request, usage: Usage) -> AsyncGenerator[NextRows]:
    backend.model.require("patch")
    grids = await asyncio.to_thread(_grids, backend, spec, request)
    budget = backend.scheduler.results
    done = 0
    warned = False
    for group in _groups(grids, budget.chunk_bytes()):
        # The sources' states are gone before any row is sent, so a caller that stalls holds none.
        async with backend.patching:
            pairs = await _run(backend, group, usage)
        for grid, patched in zip(group, pairs, strict=True):
            scores = Scores.of(grid.prompt, patched.output)
            if not warned and (warning := low_mass_warning(backend, grid.prompt, patched.output, scores)):
                warned = True
                yield NextRows(None, done, warning)
            table = _table(backend, grid, scores, patched.noise)
            step = max(budget.message_bytes() // score_row_bytes(grid.prompt), 1)
            for start in range(0, len(table), step):
                if start + step >= len(table):
                    done += 1
                yield NextRows(table.slice(start, step), done)


def _grids(backend: Backend, spec: PatchSpec, request: Request) -> list[PatchGrid]:
    given_sources = []
    for row, given in zip(request.rows, request.prompts, strict=True):
        with error_context(prompt_name(row, given.id)):
            if given.source is None:
                raise SteerlineError("it has no source to take states from")
            given_sources.append(given.source_as_run())
    prompts = check_prompts(backend, spec, request)
    with error_context("the source"):
        sources = check_prompts(backend, spec, replace(request, prompts=given_sources))
    grids = []
    for prompt, source in zip(prompts, sources, strict=True):
        request.check_cancelled()
        with error_context(str(prompt)):
            grid = PatchGrid(backend.model, spec, prompt, source)
            backend.limits.check("sweep_grid", grid.point_count, "points", "patch fewer layers, heads or positions")
            backend.limits.check("patch_bytes", grid.state_bytes, "bytes of states", "patch fewer layers or positions")
        grids.append(grid)
    return grids


def _groups(grids: Sequence[PatchGrid], room: int) -> Iterator[Sequence[PatchGrid]]:
    """Yields runs of pairs whose sources' states and results fit in `room` bytes. Each has at least one pair."""
    group: list[PatchGrid] = []
    held_bytes = 0
    points = 0
    for grid in grids:
        size = grid.state_bytes + grid.point_count * Choices(grid.prompt.choices).case_bytes
        if group and (held_bytes + size > room or points + grid.point_count > _MOST_POINTS_AT_ONCE):
            yield group
            group = []
            held_bytes = 0
            points = 0
        group.append(grid)
        held_bytes += size
        points += grid.point_count
    yield group


async def _run(backend: Backend, grids: Sequence[PatchGrid], usage: Usage) -> list[_Patched]:
    sources = await _run_sources(backend, grids, usage)
    works = await asyncio.to_thread(_works, grids, sources)
    items = [work.item for work in works]
    pushes = [work.pushes for work in works]
    runs_by_pair: list[list[CaseRun]] = [[] for _ in grids]
    async with aclosing(run_cases(backend, items, pushes, usage)) as stream:
        async for runs in stream:
            for run in runs:
                runs_by_pair[run.item].append(run)
    return [
        _in_rows(runs, source, work.case_of_point)
        for runs, source, work in zip(runs_by_pair, sources, works, strict=True)
    ]


async def _run_sources(backend: Backend, grids: Sequence[PatchGrid], usage: Usage) -> list[_SourceRun]:
    sources: list[_SourceRun] = []
    parts = []  # of the states of the source at hand, whose scores come with the last part
    async with aclosing(backend.scheduler.run((grid.source_item() for grid in grids), usage)) as stream:
        async for outputs in stream:
            for output in outputs:
                with error_context("its source"):
                    grids[len(sources)].prompt.checked(output)
                if states := output.find(StateValues):
                    parts.append(states.values)
                if scores := output.find(ChoiceLogprobs):
                    sources.append(_SourceRun(scores, np.concatenate(parts) if parts else None))
                    parts = []
    return sources


def _works(grids: Sequence[PatchGrid], sources: Sequence[_SourceRun]) -> list[PatchWork]:
    return [grid.work(source.states) for grid, source in zip(grids, sources, strict=True)]


def _in_rows(runs: Sequence[CaseRun], source: _SourceRun, case_of_point: list[int]) -> _Patched:
    case_of_row = [0, 0, *case_of_point]  # the source's row starts as a copy of the prompt's
    by_case = ChoiceLogprobs.joined([run.output.of(ChoiceLogprobs) for run in runs])
    logprobs = by_case.logprobs[case_of_row]  # [rows, choices]
    logprobs[_SOURCE_ROW] = source.scores.logprobs[0]
    noise = None
    if noises := [run.noise.logprobs for run in runs if run.noise is not None]:
        noise = Noise(np.concatenate(noises)[case_of_row], kl=None)
    return _Patched(Output((ChoiceLogprobs(logprobs, kl=None, top_token=by_case.top_token),)), noise)


def _table(backend: Backend, grid: PatchGrid, scores: Scores, noise: Noise | None) -> pa.Table:
    labels = grid.labels(backend.tokenizer.text)
    columns = {
        **key_columns([grid.prompt], len(labels)),
        **dict(zip(labels.column_names, labels.columns, strict=True)),
        **score_columns([scores]),
    }
    table = pa.table(columns, schemas.PATCH)
    if noise is None:
        return table
    effects = [pushed.log_odds - scores.log_odds for pushed in scores.pushed(noise.logprobs, values=None)]
    return table.append_column(schemas.PUSH_EFFECTS, push_effects_column(np.stack(effects, axis=1)))
