"""What items take of a batch's budget, and how to cut a sweep to fit it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from steerline_data.positions import Positions
from steerline_server.engines.base import Item
from steerline_server.engines.choices import choice_tree, common_prefix

_STEERED_SIZE = 1 / 4  # of a token: each batch of a sweep repeats the unsteered pass, so they are made large
_GROUP_SHARE = 1 / 4  # of the budget: a larger group repeats its prefix less often, and its unsteered pass more
_GROUP_SCORES = 1 << 16  # which are held until their group is done


class Cost(NamedTuple):
    size: float  # rows, which take memory
    work: float  # tokens through the whole model, and never less than the size


def cost_of(items: Sequence[Item], layers: int, after: Item | None = None) -> Cost:
    """What they add to a batch in which they follow `after`."""
    following = list(zip(items, [after, *items], strict=False))
    new = sum(_new_rows(*pair) for pair in following)
    forks = [fork for item, before in following for fork in _fork_costs(item, layers, before)]
    return Cost(max(new + sum(fork.size for fork in forks), 1), max(new + sum(fork.work for fork in forks), 1))


def unshared_tokens(item: Item) -> int:
    """The work of running each variant and choice alone."""
    return len(item.variants) * sum(len(item.context) + len(choice) - 1 for choice in item.choices or [(0,)])


def sweep_groups(items: Sequence[Item], budget: int) -> Iterator[range]:
    """Runs of items, all with the same variants, whose steered rows have enough in common to be computed together."""
    start, tokens = 0, _rows(items[0])
    steered = _steered_positions(items[0])
    for index, (before, item) in enumerate(pairwise(items), 1):
        first = min(positions.resolve(len(item.context))[0] for positions in steered)
        alike = _steered_alike(item, before, steered)
        tokens += _rows(item) - alike
        worthwhile = alike - first > (len(item.context) - first) / 4
        fits = tokens <= budget * _GROUP_SHARE and (index + 1 - start) * len(item.variants) <= _GROUP_SCORES
        if not (worthwhile and fits):
            yield range(start, index)
            start, tokens = index, _rows(item)
    yield range(start, len(items))


def variant_runs(group: Sequence[Item], layers: int, budget: int) -> Iterator[slice]:
    """The group's variants, in runs that fit a batch or, for a long prompt, that are worth repeating it for."""
    following = list(zip(group, [None, *group], strict=False))
    tokens = sum(_new_rows(item, after) for item, after in following)
    room = max(budget - tokens, budget / 2, 2 * tokens)
    start, used = 0, 0.0
    for index, costs in enumerate(zip(*(_fork_costs(item, layers, after) for item, after in following), strict=True)):
        size = sum(cost.size for cost in costs)
        if used + size > room:
            yield slice(start, index)
            start, used = index, 0.0
        used += size
    yield slice(start, len(group[0].variants))


def _rows(item: Item) -> int:
    return len(item.context) + len(choice_tree(item.choices).paths) - 1


def _new_rows(item: Item, after: Item | None) -> int:
    return _rows(item) - (common_prefix(item.context, after.context) if after else 0)


def _steered_positions(item: Item) -> set[Positions]:
    return {edit.positions for variant in item.variants for edit in variant}


def _fork_costs(item: Item, layers: int, after: Item | None) -> Iterator[Cost]:
    """For each variant, its own steered rows, which pass through only the layers above their steer."""
    steered = _steered_positions(item)
    alike = _steered_alike(item, after, steered) if after and after.variants == item.variants else 0
    own = {positions: _rows(item) - max(positions.resolve(len(item.context))[0], alike) for positions in steered}
    for variant in item.variants:
        size = max((own[edit.positions] for edit in variant), default=0) * _STEERED_SIZE
        yield Cost(size, max([size, *(own[e.positions] * (1 - (e.effect.layer + 1) / layers) for e in variant)]))


def _steered_alike(item: Item, other: Item, steered: set[Positions]) -> int:
    """How many tokens both start with that are also steered alike: positions may count from either's end."""
    alike = common_prefix(item.context, other.context)
    for positions in steered:
        mine, theirs = (set(positions.resolve(len(one.context))) for one in (item, other))
        alike = min([alike, *(mine ^ theirs)])
    return alike
