"""Progress and time left, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress(description: str) -> Iterator[Callable[[int, int | None], None]]:
    """Gives a callback `(done, total)`. It draws a bar in a terminal, and writes a line now and then in a log."""
    if not sys.stderr.isatty():
        yield _lines(description)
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


def _lines(description: str) -> Callable[[int, int | None], None]:
    began = written = time.monotonic()
    first: int | None = None  # what a resumed job had done already says nothing of its speed
    latest: tuple[int, int | None] | None = None

    def report(done: int, total: int | None) -> None:
        nonlocal first, latest, written
        if (done, total) == latest:
            return
        now, latest = time.monotonic(), (done, total)
        first = done if first is None else first
        if done == total:
            print(f"{description}: {done}/{total} in {timedelta(seconds=round(now - began))}", file=sys.stderr)
        elif first < done and now - written >= _SECONDS_BETWEEN_LINES:
            rate = (done - first) / (now - began)
            rest = (
                f"/{total}, about {timedelta(seconds=round((total - done) / rate))} left"
                if total
                else f", {rate:.0f} a second"
            )
            print(f"{description}: {done}{rest}", file=sys.stderr)
            written = now

    return report
