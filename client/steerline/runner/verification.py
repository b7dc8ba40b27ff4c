"""The two stages of an estimated patch, of which the second runs its largest points exactly.

estimate every point of every pair -> rank the points over all pairs -> run the first few, on the same tokens
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import pyarrow as pa
from pydantic import ConfigDict, TypeAdapter

from steerline.runner import sinks
from steerline.runner.corpus import Corpus
from steerline.runner.folders import Fill, FolderJob, Stores, fill_folders
from steerline.runner.task import OnProgress, Task
from steerline.staged_progress import OnStage
from steerline_data.errors import SteerlineError, error_context
from steerline_data.field_types import Index
from steerline_data.files import in_thread
from steerline_data.patching import GridPoint
from steerline_data.specs import PatchSpec, RunSpec
from steerline_data.store.manifest import Kind, Manifest, shard_path
from steerline_data.store.results import Results
from steerline_data.store.verified import check_verified_folders, verified_folder
from steerline_data.validation import refusal

ESTIMATING = "Estimating"
VERIFYING = "Verifying"
_WHILE_VERIFYING = "verifying the largest estimates"
_VERIFIED_BY_DEFAULT = 20
_ROWS_IN_A_PART = 1 << 17
_NOT_A_COUNT = refusal("verify is a number of points, 0 or more; not {given!r:.40}")
_COUNT = TypeAdapter[int](Annotated[Index, _NOT_A_COUNT], config=ConfigDict(strict=True))


def points_to_verify(spec: PatchSpec, verify: int | None) -> int:
    """Checks a patch's `verify`, and fills in its default."""
    if verify is None:
        return _VERIFIED_BY_DEFAULT if spec.is_estimated else 0
    count = _COUNT.validate_python(verify)
    if count and not spec.is_estimated:
        raise SteerlineError(
            "verify checks estimates, and the method 'exact' makes none; leave it out, or use the method 'gradient' "
            "or 'integrated'"
        )
    return count


@dataclass(frozen=True)
class Verification:
    """Runs an estimated patch, and then exactly the `count` points with the largest estimates."""

    count: int
    on_stage: OnStage | None

    async def to_memory(self, task: Task[RunSpec]) -> Results:
        """Returns both stages' rows. `task` has been checked."""
        manifest = task.manifest("patch")
        estimates = (await sinks.to_memory(self._in_stage(task, ESTIMATING)))["patch"]
        # It comes as a part for each pair, and each part costs a query some milliseconds.
        estimates = pa.Table.from_batches(estimates.combine_chunks().to_batches(_ROWS_IN_A_PART))
        points = await self._largest(Results(manifest, estimates))
        if not points:
            return Results(manifest, estimates)
        exact_task = self._exact_task(task, points)
        with error_context(_WHILE_VERIFYING):
            exact = (await sinks.to_memory(exact_task))["patch"]
        return Results(manifest, estimates, verified=Results(exact_task.manifest("patch"), exact))

    async def to_folder(self, job: FolderJob, fill: Fill) -> Manifest:
        """Writes what the job's folder lacks of either stage. It is locked, and unfinished, until both are done."""
        return await fill_folders(job, partial(self._fill_in_two_stages, fill))

    async def _fill_in_two_stages(self, fill: Fill, job: FolderJob, stores: Stores) -> int:
        store = stores["patch"]
        await in_thread(check_verified_folders, store.folder, store.manifest)
        input_rows = await fill(replace(job, task=self._in_stage(job.task, ESTIMATING)), stores)
        shards = [shard_path(store.folder, rows) for rows in store.manifest.shards()]
        points = await self._largest(Results(store.manifest, shards))
        await in_thread(store.expect_verified, len(points))
        if points:
            folders: dict[Kind, Path] = {"patch": verified_folder(store.folder, len(points))}
            exact_job = FolderJob(self._exact_task(job.task, points), Corpus.whole(job.task.block), folders)
            with error_context(_WHILE_VERIFYING):
                await fill_folders(exact_job, fill)
        return input_rows

    async def _largest(self, estimates: Results) -> list[GridPoint]:
        if not self.count:
            return []
        from steerline_data.summaries.patch_points import largest_estimates

        largest = await in_thread(lambda: largest_estimates(estimates.scan_in_parts(), self.count))
        return [GridPoint(**axes) for axes in largest.iter_rows(named=True)]

    def _exact_task(self, task: Task[RunSpec], points: list[GridPoint]) -> Task[RunSpec]:
        """Returns the task that runs these points. It takes over the first stage's check and tokens."""
        assert isinstance(task.spec, PatchSpec)
        spec = replace(task.spec, method="exact", points=points)
        return self._in_stage(task.with_spec(spec), VERIFYING)

    def _in_stage(self, task: Task[RunSpec], stage: str) -> Task[RunSpec]:
        return replace(task, progress=partial(self.on_stage, stage) if self.on_stage else None)


def as_one_stage(progress: OnProgress | None, verifies: bool) -> OnStage | None:
    """Tells `progress` of both stages with one count, to which a pair adds a half in each."""
    if progress is None:
        return None

    def report(stage: str, done: int, total: int | None) -> None:
        assert total is not None  # a patch reads its whole input first
        if verifies:
            halves = done if stage == ESTIMATING else total + done
            done = halves // 2
        progress(done, total)

    return report
