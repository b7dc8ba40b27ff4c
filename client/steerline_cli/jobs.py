"""Running a command's job through the SDK's runner, with its progress on standard error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import steerline as sl
from steerline.client import wait
from steerline.runner import sinks
from steerline.runner.checks import check_padding
from steerline.runner.corpus import Corpus
from steerline.runner.padding import UnmaskedIds
from steerline.runner.task import OnProgress, Task
from steerline.runner.verification import Verification
from steerline_cli.output.progress import progress
from steerline_cli.output.stages import staged_progress
from steerline_data.specs import RunSpec
from steerline_data.store.manifest import Kind, Manifest
from steerline_data.store.results import to_frame

if TYPE_CHECKING:
    import polars as pl


class RowCounts(NamedTuple):
    """How many of the input's rows ran, and how many were left out as empty or too long."""

    ran: int
    skipped: int

    @classmethod
    def of(cls, manifest: Manifest) -> "RowCounts":
        return cls(ran=manifest.rows - len(manifest.skipped), skipped=len(manifest.skipped))


@dataclass(frozen=True)
class CommandJob:
    """A spec over a command's prompts. Where a method takes `doing`, that is the word beside the progress bar."""

    client: sl.Client
    spec: RunSpec
    corpus: Corpus
    sets: Sequence[sl.Vectors | sl.Sae]
    skip_too_long: bool

    def to_folder(
        self, kind: Kind, folder: Path, doing: str, announce: Callable[[Task[RunSpec]], None] | None = None
    ) -> RowCounts:
        """`announce` gets the task of the input's first block, before the model runs."""
        runner = self.client.runner
        begin = partial(runner.folder_job, self.spec, self.corpus, {kind: folder}, self.sets, self.skip_too_long)
        job = None
        if announce:  # whose line must come before the bar. Otherwise the bar is up while the rows are checked, too.
            job = wait(begin())
            announce(job.task)
        with progress(doing) as report:
            if job is None:
                job = wait(begin())
            manifest = wait(runner.to_folders(job, report))
        return RowCounts.of(manifest)

    def to_verified_folder(self, folder: Path, verified: int) -> RowCounts:
        """Runs an estimated patch, and then exactly so many of its points."""
        runner = self.client.runner
        job = wait(runner.folder_job(self.spec, self.corpus, {"patch": folder}, self.sets, self.skip_too_long))
        with staged_progress() as report:
            manifest = wait(Verification(verified, report).to_folder(job, runner.fill))
        return RowCounts.of(manifest)

    def to_file(self, kind: Kind, file: Path, doing: str) -> RowCounts:
        with progress(doing) as report:
            task = self.checked_task(report)
            wait(sinks.to_file(task, kind, file))
        return _row_counts(task)

    def to_server(self, name: str, doing: str) -> RowCounts:
        with progress(doing) as report:
            task = self.checked_task(report)
            wait(sinks.to_server(task, name))
        return _row_counts(task)

    def to_frame(self, kind: Kind, doing: str) -> "pl.DataFrame":
        with progress(doing) as report:
            tables = wait(sinks.to_memory(self.checked_task(report)))
        return to_frame(tables[kind])

    def checked_task(self, report: OnProgress | None = None) -> Task[RunSpec]:
        """Returns the task, with every row checked. The corpus must have been read whole."""
        return wait(
            self.client.runner.checked_task(self.spec, self.corpus.first, self.sets, report, self.skip_too_long)
        )


def _row_counts(task: Task[RunSpec]) -> RowCounts:
    return RowCounts(ran=len(task.rows) - len(task.skipped), skipped=len(task.skipped))


def warn_of_padding(client: sl.Client, prompts: Sequence[sl.Prompt]) -> None:
    """Warns of token ids from a file that look padded. The SDK takes a `Prompt` as it is, and does not look."""
    check_padding(client.info(), UnmaskedIds.among(dict(enumerate(prompts)), "prompt"))
