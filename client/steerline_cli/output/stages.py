"""The progress of a call that goes through several stages."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from steerline_cli.output.progress import Report, progress


@contextmanager
def staged_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """Gives a callback that takes a stage's name and its progress. Another name ends one bar and begins the next."""
    under_way: dict[str, Report] = {}  # at most one stage
    with ExitStack() as open_bar:

        def report(stage: str, done: int, total: int | None) -> None:
            if stage not in under_way:
                open_bar.close()
                under_way.clear()
                under_way[stage] = open_bar.enter_context(progress(stage))
            under_way[stage](done, total)

        yield report
