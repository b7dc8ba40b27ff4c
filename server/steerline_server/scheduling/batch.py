"""Running one batch on an engine, so that neither a lack of memory nor one item's NaN fails the others."""

from collections.abc import Sequence

from steerline_server.engines.base import Engine, Following, OutOfMemory, Pause, nothing_follows
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.limits import OverLimit


def compute(engine: Engine, items: Sequence[Item], pause: Pause, following: Following) -> BatchOutput:
    """Returns the items' outputs. Each one that is not finite is computed again alone."""
    batch = _within_memory(engine, items, pause, following)
    if len(items) > 1:
        # Attention multiplies a neighbour's values by zero, and zero times NaN is NaN. Run alone, only the item that
        # is at fault stays non-finite.
        for number, item in enumerate(items):
            if not batch.outputs[number].is_finite():
                [unshared] = _within_memory(engine, [item], pause).outputs
                batch.outputs[number] = unshared
    return batch


def _within_memory(
    engine: Engine, items: Sequence[Item], pause: Pause, following: Following = nothing_follows
) -> BatchOutput:
    """Halves a batch until its parts fit: by items, and then by cases."""
    try:
        return engine.run(items, pause, following)
    except OutOfMemory:
        pass  # out of this block, the traceback no longer holds the batch's tensors
    if len(items) == 1:
        return _in_halves_of_cases(engine, items[0], pause)
    middle = len(items) // 2
    first = _within_memory(engine, items[:middle], pause)
    second = _within_memory(engine, items[middle:], pause)
    return BatchOutput(first.outputs + second.outputs, first.work + second.work)


def _in_halves_of_cases(engine: Engine, item: Item, pause: Pause) -> BatchOutput:
    repeated = 1 if item.compares_with_first_case else 0  # the cases that both halves must have
    half = (len(item.cases) - repeated) // 2
    if half == 0:
        raise OverLimit(
            f"the device has too little memory for one prompt of {len(item.tokens)} tokens; shorten it or, in a "
            "dump, read fewer layers or use a window"
        )
    middle = repeated + half
    first = _within_memory(engine, [item.with_cases(slice(0, middle))], pause)
    second = _within_memory(engine, [item.with_cases(slice(middle, None))], pause)
    later_cases = second.outputs[0].of_cases(slice(repeated, None))
    return BatchOutput([Output.joined([first.outputs[0], later_cases])], first.work + second.work)
