"""How to cut a sweep, whose items have many cases each, so that it fits batches and repeats little."""

from collections.abc import Iterator, Sequence

import numpy as np

from steerline_server.engines.costs import Costs, with_previous
from steerline_server.engines.items import Item

_GROUP_SHARE = 1 / 4  # of the budget, for a group's unsteered tokens. A larger group repeats its steered prefix less.
_LEAST_ALIKE = 1 / 4  # of an item's steered tokens, which it must share with the one before it to join its group


def sweep_groups(items: Sequence[Item], costs: Costs, budget: int, most_bytes: int) -> Iterator[range]:
    """Yields runs of items whose steered rows have enough in common to be computed together.

    A group's logprobs are held until all of it is done, which is what `most_bytes` bounds.
    """
    start = 0
    tokens = costs.common(items[0], None)
    held_bytes = 0
    for number in range(1, len(items)):
        item = items[number]
        previous = items[number - 1]
        tokens += costs.common(item, previous)
        held_bytes += len(item.cases) * item.case_bytes
        is_full = tokens > budget * _GROUP_SHARE or held_bytes > most_bytes
        if is_full or costs.steered_alike(item, previous) <= _LEAST_ALIKE:
            yield range(start, number)
            start = number
            tokens = costs.common(item, None)
            held_bytes = 0
    yield range(start, len(items))


def case_runs(group: Sequence[Item], costs: Costs, budget: int, most_bytes: int) -> Iterator[slice]:
    """Yields the group's cases, in runs that fit a batch. Each run has at least one case."""
    pairs = list(with_previous(group))
    common_tokens = sum(costs.common(item, previous) for item, previous in pairs)
    # Each run computes the common tokens again. So for long prompts it goes over the budget, to be worth that.
    room = max(budget - common_tokens, budget / 2, 2 * common_tokens)
    most_cases = most_bytes // group[0].case_bytes

    sizes = np.sum([costs.by_case(item, previous).size for item, previous in pairs], axis=0)  # [cases]
    size_through = sizes.cumsum()  # [cases]: of each case and those before it
    start = 0
    size_before = 0.0
    while start < len(sizes):
        fitting_stop = int(size_through.searchsorted(size_before + room, "right"))
        stop = max(min(fitting_stop, start + most_cases), start + 1)
        yield slice(start, stop)
        start = stop
        size_before = size_through[stop - 1]
