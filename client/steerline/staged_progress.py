"""Reporting the progress of a call that goes through several stages."""

from collections.abc import Callable
from functools import partial

from steerline.runner.task import OnProgress

OnStage = Callable[[str, int, int | None], None]  # is told a stage's name, how much of it is done, and of how much


def begin_stage(on_stage: OnStage | None, stage: str) -> OnProgress | None:
    """Announces a stage, and returns the function that reports how far it is."""
    if on_stage is None:
        return None
    on_stage(stage, 0, None)
    return partial(on_stage, stage)
