"""Running one batch on an engine, so that neither a lack of memory nor one item's NaN fails the others."""

from collections.abc import Sequence

import numpy as np

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import Engine, Following, OutOfMemory, Pause
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Choices, Item, Output
from steerline_server.limits import OverLimit


def compute(engine: Engine, items: Sequence[Item], pause: Pause, following: Following) -> tuple[list[Output], float]:
    outputs, work = _within_memory(engine, items, pause, following)
    for index, output in enumerate(outputs):
        # Attention multiplies a neighbour's values by zero, and zero times NaN is NaN. Alone, only the item that is at
        # fault stays non-finite.
        if len(items) > 1 and not output.finite():
            outputs[index] = _within_memory(engine, [items[index]], pause)[0][0]
    return outputs, work


def is_alive(engine: Engine) -> bool:
    """A refusal is an answer: only an engine that fails unexpectedly on the least of items is dead."""
    try:
        engine.run([Item((0,), CaseList([()]), Choices(((0,),)))], lambda: None)
    except Exception as error:
        return isinstance(error, OutOfMemory | SteerlineError)
    return True


def _within_memory(
    engine: Engine, items: Sequence[Item], pause: Pause, following: Following = tuple
) -> tuple[list[Output], float]:
    try:
        return engine.run(items, pause, following)
    except OutOfMemory:
        pass  # out of this block, the traceback no longer holds the batch's tensors
    kl = items[0].reads_kl  # then the first case is in both halves
    if len(items) > 1:
        halves = [items[: len(items) // 2], items[len(items) // 2 :]]
    elif (half := (len(items[0].cases) - kl) // 2) > 0:
        halves = [[items[0].with_cases(run)] for run in (slice(0, half + kl), slice(half + kl, None))]
    else:
        raise OverLimit(
            f"the device has too little memory for one prompt of {len(items[0].tokens)} tokens; shorten it or, in a "
            "dump, read fewer layers or use a window"
        )
    (first, some_work), (second, more_work) = (_within_memory(engine, part, pause) for part in halves)
    if len(items) == 1:
        for name, rest in second[0].by_case.items():
            setattr(first[0], name, np.concatenate([first[0].by_case[name], rest[int(kl) :]]))
        second = []
    return first + second, some_work + more_work
