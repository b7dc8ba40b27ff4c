"""Work in the background that shows its progress, can be stopped, and gives way to a newer request."""

import asyncio
import logging
import warnings
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Literal

import steerline as sl

_LOG = logging.getLogger("steerline")


@dataclass(frozen=True)
class Status:
    state: Literal["idle", "running", "done", "stopped", "failed"] = "idle"
    stage: str = ""
    done: int = 0
    total: int | None = None  # None while it is unknown
    error: str = ""
    warnings: tuple[str, ...] = ()


class Run:
    """One attempt at a job. It has a status of its own, so a late report cannot reach the run that replaced it."""

    def __init__(self, status: Status) -> None:
        self.status = status

    def report(self, stage: str, done: int = 0, total: int | None = None) -> None:
        self.status = replace(self.status, stage=stage, done=done, total=total)

    def warn(self, message: str) -> None:
        if message not in self.status.warnings:
            self.status = replace(self.status, warnings=(*self.status.warnings, message))


Work = Callable[[Run], Awaitable[None]]
_CURRENT_RUN: ContextVar[Run | None] = ContextVar("current_run", default=None)


class Job:
    """A place for one piece of work at a time."""

    def __init__(self) -> None:
        self._run = Run(Status())
        self._work: Work | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def status(self) -> Status:
        return self._run.status

    @property
    def can_start_again(self) -> bool:
        return self._work is not None

    def start(self, work: Work) -> None:
        """Runs `work` in the place of whatever is under way."""
        self.stop()
        self._work = work
        self._run = Run(Status("running"))
        self._task = asyncio.create_task(_attempt(work, self._run))

    def start_again(self) -> None:
        if self._work:
            self.start(self._work)

    def stop(self) -> None:
        if self._task and self.status.state == "running":
            self._task.cancel()
            self._run.status = replace(self.status, state="stopped")

    def fail(self, error: str) -> None:
        """Reports a request that was refused before it came to any work."""
        self.clear()
        self._run = Run(Status("failed", error=error))

    def clear(self) -> None:
        """Stops the work, and forgets it."""
        self.stop()
        self._work = None
        self._run = Run(Status())

    async def ended(self) -> Status:
        if self._task:
            await asyncio.wait([self._task])
        return self.status


async def _attempt(work: Work, run: Run) -> None:
    _CURRENT_RUN.set(run)
    try:
        await work(run)
    except (sl.SteerlineError, OSError) as error:
        run.status = replace(run.status, state="failed", error=str(error))
    except Exception as error:  # a fault of ours, which must not leave the page waiting
        _LOG.exception("A job of the page failed")
        message = f"Steerline failed unexpectedly ({error!r:.200}); the terminal has the details"
        run.status = replace(run.status, state="failed", error=message)
    else:
        run.status = replace(run.status, state="done")


@contextmanager
def warnings_to_their_jobs() -> Iterator[None]:
    """Gives each of the SDK's warnings to the job that caused it, however often it has been given before."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", "tune found no steer")  # its verdict says so

        def show(message: Warning | str, category: type[Warning], *where: object, **how: object) -> None:
            run = _CURRENT_RUN.get()
            if run and issubclass(category, UserWarning):
                run.warn(str(message))
            else:
                _LOG.warning("Warning: %s", sl.visible(str(message)))

        warnings.showwarning = show
        yield
