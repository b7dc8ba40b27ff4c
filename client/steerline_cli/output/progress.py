"""Progress and time left, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from steerline_cli.output.terminal import echo

Report = Callable[[int, int | None], None]
"""Is given how many prompts are done, and how many there are, which is None until a streamed input ends."""

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress(description: str) -> Iterator[Report]:
    """Gives a callback that draws a bar in a terminal, and writes a line now and then in a log."""
    if not sys.stderr.isatty():
        yield _ProgressLines(description).report
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=2, speed_estimate_period=300) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


class StageDisplay:
    """Shows a study's lines and, below each, the progress of the stage that it announces."""

    def __init__(self) -> None:
        self._open_bar = ExitStack()
        self._report: Report | None = None

    def say(self, line: str) -> None:
        self.close()
        echo(line, err=True)

    def report(self, stage: str, done: int, total: int) -> None:
        if self._report is None:
            self._report = self._open_bar.enter_context(progress(stage))
        self._report(done, total)

    def close(self) -> None:
        """Ends the bar of the stage that is under way, if there is one."""
        self._open_bar.close()
        self._report = None


class _ProgressLines:
    """Writes a job's progress as plain lines: one every few seconds, and one at the end."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._began = time.monotonic()
        self._last_written = self._began
        self._done_at_start: int | None = None  # what a resumed job had done already says nothing of its speed
        self._last_report: tuple[int, int | None] | None = None

    def report(self, done: int, total: int | None) -> None:
        if (done, total) == self._last_report:
            return
        self._last_report = (done, total)
        if self._done_at_start is None:
            self._done_at_start = done
        now = time.monotonic()
        elapsed = now - self._began
        if done == total:
            self._write(f"{done}/{total} in {_duration(elapsed)}")
        elif done > self._done_at_start and now - self._last_written >= _SECONDS_BETWEEN_LINES:
            rate = (done - self._done_at_start) / elapsed
            if total:
                self._write(f"{done}/{total}, about {_duration((total - done) / rate)} left")
            else:
                self._write(f"{done}, {rate:.0f} a second")
            self._last_written = now

    def _write(self, state: str) -> None:
        print(f"{self._description}: {state}", file=sys.stderr)


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
