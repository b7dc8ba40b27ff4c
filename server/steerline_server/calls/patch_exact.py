"""An exact patch: the sources' states are read, and then each point is a case that puts some of them in."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import error_context
from steerline_server.calls.cases import CaseRun, run_cases
from steerline_server.calls.common import Backend
from steerline_server.calls.noise import Noise, push_effects_column
from steerline_server.calls.patch_grid import PatchGrid, PatchWork
from steerline_server.calls.patch_table import PatchedPair
from steerline_server.calls.score import Scores
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.readouts.states import StateValues
from steerline_server.scheduling.chunks import Usage

_MOST_POINTS_AT_ONCE = 1 << 13
_SOURCE_ROW = 1  # of a pair's table; its prompt's own run comes first


class _SourceRun(NamedTuple):
    scores: ChoiceLogprobs
    states: NDArray[np.float32] | None  # [positions, layers, width]; None if no patch would change anything


class _PairResults(NamedTuple):
    """One pair's results, with a case for each row of its table: its prompt, its source, and then each point."""

    output: Output
    noise: Noise | None


async def exact_patches(backend: Backend, grids: Sequence[PatchGrid], usage: Usage) -> AsyncGenerator[PatchedPair]:
    for grid in grids:
        with error_context(str(grid.prompt)):
            backend.limits.check("patch_bytes", grid.state_bytes, "bytes of states", "patch fewer layers or positions")
    for group in _groups(grids, backend.scheduler.results.chunk_bytes()):
        # The sources' states are gone before any row is sent, so a caller that stalls holds none.
        async with backend.patching:
            pairs = await _run(backend, group, usage)
        for grid, (output, noise) in zip(group, pairs, strict=True):
            last_column = None
            if noise is not None:
                scores = Scores.of(grid.prompt, output)
                effects = [pushed.log_odds - scores.log_odds for pushed in scores.pushed(noise.logprobs, values=None)]
                last_column = (schemas.PUSH_EFFECTS, push_effects_column(np.stack(effects, axis=1)))
            yield PatchedPair(grid, "patched", output, last_column)


def _groups(grids: Sequence[PatchGrid], room: int) -> Iterator[Sequence[PatchGrid]]:
    """Yields runs of pairs whose sources' states and results fit in `room` bytes. Each has at least one pair."""
    group: list[PatchGrid] = []
    held_bytes = 0
    points = 0
    for grid in grids:
        size = grid.state_bytes + grid.points.count * Choices(grid.prompt.choices).case_bytes
        if group and (held_bytes + size > room or points + grid.points.count > _MOST_POINTS_AT_ONCE):
            yield group
            group = []
            held_bytes = 0
            points = 0
        group.append(grid)
        held_bytes += size
        points += grid.points.count
    yield group


async def _run(backend: Backend, grids: Sequence[PatchGrid], usage: Usage) -> list[_PairResults]:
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


def _in_rows(runs: Sequence[CaseRun], source: _SourceRun, case_of_point: list[int]) -> _PairResults:
    case_of_row = [0, 0, *case_of_point]  # the source's row starts as a copy of the prompt's
    by_case = ChoiceLogprobs.joined([run.output.of(ChoiceLogprobs) for run in runs])
    logprobs = by_case.logprobs[case_of_row]  # [rows, choices]
    logprobs[_SOURCE_ROW] = source.scores.logprobs[0]
    noise = None
    if noises := [run.noise.logprobs for run in runs if run.noise is not None]:
        noise = Noise(np.concatenate(noises)[case_of_row], kl=None)
    return _PairResults(Output((ChoiceLogprobs(logprobs, kl=None, top_token=by_case.top_token),)), noise)
