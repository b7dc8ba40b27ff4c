"""Patch: each prompt's scores with its source's states put in, one point of a grid at a time."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from steerline_data.errors import error_context
from steerline_data.specs import PatchSpec
from steerline_server import metrics
from steerline_server.calls.common import Backend, NextRows, Request
from steerline_server.calls.pairs import check_pairs
from steerline_server.calls.patch_estimated import estimated_patches
from steerline_server.calls.patch_exact import exact_patches
from steerline_server.calls.patch_grid import PatchGrid
from steerline_server.calls.patch_points import GridAxes
from steerline_server.calls.patch_table import patch_table
from steerline_server.calls.score import Scores, low_mass_warning, score_row_bytes
from steerline_server.scheduling.chunks import Usage


async def patch(backend: Backend, spec: PatchSpec, request: Request, usage: Usage) -> AsyncGenerator[NextRows]:
    backend.model.require("patch")
    grids = await asyncio.to_thread(_grids, backend, spec, request)
    if spec.is_estimated:
        pairs = estimated_patches(backend, grids, spec.method == "integrated", usage)
    else:
        pairs = exact_patches(backend, grids, usage)
    done = 0
    warned = False
    async with aclosing(pairs):
        async for patched in pairs:
            prompt = patched.grid.prompt
            scores = Scores.of(prompt, patched.scored)
            if not warned and (warning := low_mass_warning(backend, prompt, patched.scored, scores)):
                warned = True
                yield NextRows(None, done, warning)
            with metrics.stage("table"):
                table = patch_table(patched, scores, backend.tokenizer)
            step = max(backend.scheduler.results.message_bytes() // score_row_bytes(prompt), 1)
            for start in range(0, len(table), step):
                if start + step >= len(table):
                    done += 1
                yield NextRows(table.slice(start, step), done)


def _grids(backend: Backend, spec: PatchSpec, request: Request) -> list[PatchGrid]:
    axes = GridAxes(backend.model, spec)
    grids = []
    for pair in check_pairs(backend, spec, request):
        request.check_cancelled()
        with error_context(str(pair.prompt)):
            grid = PatchGrid(backend.model, axes, spec.positions, pair)
            backend.limits.check("sweep_grid", grid.points.count, "points", "patch fewer layers, heads or positions")
        grids.append(grid)
    return grids
