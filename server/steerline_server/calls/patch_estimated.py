"""An estimated patch: every point's change in the first choice's log-odds, from a few passes with gradients."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np
import pyarrow as pa

from steerline_data import schemas
from steerline_data.errors import SteerlineError, error_context
from steerline_server.calls.common import Backend
from steerline_server.calls.pairs import check_can_differentiate, run_pairs
from steerline_server.calls.patch_grid import PatchGrid
from steerline_server.calls.patch_points import GridAxes
from steerline_server.calls.patch_table import PatchedPair
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.attribution import EstimatedGrid, EstimatePatches, PatchEstimates
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.scheduling.chunks import Usage


async def estimated_patches(
    backend: Backend, grids: Sequence[PatchGrid], integrated: bool, usage: Usage
) -> AsyncGenerator[PatchedPair]:
    backend.model.require("gradients")
    readouts = await asyncio.to_thread(_readouts, backend, grids, integrated)
    async with aclosing(run_pairs(backend, [grid.prompt for grid in grids], readouts, usage)) as outputs:
        async for place, output in outputs:
            estimates = output.of(PatchEstimates)
            own_runs = Output((ChoiceLogprobs.joined([estimates.prompt, estimates.source]),))
            yield PatchedPair(grids[place], "estimated", own_runs, (schemas.CHANGE, _changes(grids[place], estimates)))


def _readouts(backend: Backend, grids: Sequence[PatchGrid], integrated: bool) -> list[EstimatePatches]:
    estimated = _estimated_grid(backend.model, grids[0].axes, integrated)
    readouts = []
    for grid in grids:
        with error_context(str(grid.prompt)):
            if integrated:
                grid.pair.check_side_by_side("the method 'integrated'")
            read = [min(match.position, match.source) for match in grid.changing]
            start = min([grid.pair.shared_start(backend.model), *read])
            readouts.append(EstimatePatches(grid.pair.for_gradients(start), estimated, grid.changing))
            check_can_differentiate(backend, readouts[-1])
    return readouts


def _estimated_grid(model: ModelInfo, axes: GridAxes, integrated: bool) -> EstimatedGrid:
    # The sum of several layers' estimates would count an early patch again in each later one, which overwrites it.
    if "layer" not in axes.names and len(axes.layers) > 1:
        raise SteerlineError(
            "patches at several layers at once cannot be estimated; add 'layer' to by, or use the method 'exact'"
        )
    if integrated:
        model.site(0, "resid_pre")  # which are the embeddings
    sites = model.sites(axes.layers, axes.component)
    if axes.parts:
        model.check_alike(sites, model.parts_of)
    return EstimatedGrid(
        component=axes.component,
        layers=tuple(axes.layers),
        part_count=model.heads_at(sites[0]) if axes.parts else 1,
        parts=axes.parts or (0,),
        by_part=axes.part_axis is not None,
        by_position="position" in axes.names,
        integrated=integrated,
    )


def _changes(grid: PatchGrid, estimates: PatchEstimates) -> pa.Array:
    """Returns the column `change`. It is null for the two own runs, and 0 where the two have the same state."""
    changes = estimates.changes.astype(np.float64)  # [layers, parts, the changing matches]
    if "position" in grid.axes.names:
        changing = set(grid.changing)
        of_changing = changes
        changes = np.zeros((*of_changing.shape[:2], len(grid.matches)))
        changes[:, :, [match in changing for match in grid.matches]] = of_changing
    return pa.concat_arrays([pa.nulls(2, pa.float64()), pa.array(changes.ravel())])
