"""Running one batch on an engine, so that neither a lack of memory nor one item's NaN fails the others."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from steerline_server.engines.base import Engine, Item, OutOfMemory, Output
from steerline_server.limits import OverLimit

Pause = Callable[[], None]


def compute(engine: Engine, items: Sequence[Item], pause: Pause) -> tuple[list[Output], float]:
    outputs, work = _within_memory(engine, items, pause)
    for index, output in enumerate(outputs):
        # Attention multiplies a neighbour's values by zero, and zero times NaN is NaN. Alone, only the item that is at
        # fault stays non-finite.
        if len(items) > 1 and not output.finite():
            outputs[index] = _within_memory(engine, [items[index]], pause)[0][0]
    return outputs, work


def is_alive(engine: Engine) -> bool:
    try:
        engine.run([Item((0,), [()], ((0,),))], lambda: None)
    except Exception as error:
        return isinstance(error, OutOfMemory)
    return True


def _within_memory(engine: Engine, items: Sequence[Item], pause: Pause) -> tuple[list[Output], float]:
    try:
        return engine.run(items, pause)
    except OutOfMemory:
        pass  # out of this block, the traceback no longer holds the batch's tensors
    if len(items) > 1:
        halves = [items[: len(items) // 2], items[len(items) // 2 :]]
    elif (half := len(items[0].variants) // 2) > 0:
        halves = [[replace(items[0], variants=some)] for some in (items[0].variants[:half], items[0].variants[half:])]
    else:
        raise OverLimit(
            f"the device has too little memory for one prompt of {len(items[0].context)} tokens; shorten it or, in a "
            "dump, read fewer layers or use a window"
        )
    (first, some_work), (second, more_work) = (_within_memory(engine, part, pause) for part in halves)
    if len(items) == 1:
        assert first[0].logprobs is not None and second[0].logprobs is not None
        first[0].logprobs = np.concatenate([first[0].logprobs, second[0].logprobs])
        second = []
    return first + second, some_work + more_work
