"""What items cost against a batch's budget, in tokens through the whole model, and how to cut a sweep to fit it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from steerline_data.positions import Positions
from steerline_server.engines.base import Item
from steerline_server.engines.choices import choice_tree, common_prefix

_LEAST_DEPTH = 1 / 4  # what a row costs at least, however late it forks, because it still takes memory
_STEERS_PER_BATCH = 8  # at least, for a group, since each batch repeats the group's unsteered pass
_GROUP_SCORES = 1 << 16  # which are held until their group is done


def item_cost(item: Item, layers: int, after: Item | None = None) -> float:
    """What it adds to a batch in which it follows `after`."""
    return max(_new_rows(item, after) + sum(_fork_costs(item, layers, after)), 1)


def sweep_groups(items: Sequence[Item], budget: int) -> Iterator[range]:
    """Runs of items, all with the same variants, whose steered rows have enough in common to be computed together."""
    start, tokens = 0, _rows(items[0])
    steered = _steered_positions(items[0])
    for index, (before, item) in enumerate(pairwise(items), 1):
        first = min(positions.resolve(len(item.context))[0] for positions in steered)
        alike = _steered_alike(item, before, steered)
        tokens += _rows(item) - alike
        worthwhile = alike - first > (len(item.context) - first) / 4
        fits = tokens <= budget / _STEERS_PER_BATCH and (index + 1 - start) * len(item.variants) <= _GROUP_SCORES
        if not (worthwhile and fits):
            yield range(start, index)
            start, tokens = index, _rows(item)
    yield range(start, len(items))


def variant_runs(group: Sequence[Item], layers: int, budget: int) -> Iterator[slice]:
    """The group's variants, in runs that fit a batch or, for a long prompt, that are worth repeating it for."""
    following = list(zip(group, [None, *group], strict=False))
    tokens = sum(_new_rows(item, after) for item, after in following)
    room = max(budget - tokens, budget / 2, 4 * tokens)
    start, used = 0, 0.0
    for index, costs in enumerate(zip(*(_fork_costs(item, layers, after) for item, after in following), strict=True)):
        if used + sum(costs) > room:
            yield slice(start, index)
            start, used = index, 0.0
        used += sum(costs)
    yield slice(start, len(group[0].variants))


def _rows(item: Item) -> int:
    return len(item.context) + len(choice_tree(item.choices).paths) - 1


def _new_rows(item: Item, after: Item | None) -> int:
    return _rows(item) - (common_prefix(item.context, after.context) if after else 0)


def _steered_positions(item: Item) -> set[Positions]:
    return {edit.positions for variant in item.variants for edit in variant}


def _fork_costs(item: Item, layers: int, after: Item | None) -> Iterator[float]:
    """For each variant, its own steered rows times the share of the layers that they pass through."""
    steered = _steered_positions(item)
    alike = _steered_alike(item, after, steered) if after and after.variants == item.variants else 0
    own = {positions: _rows(item) - max(positions.resolve(len(item.context))[0], alike) for positions in steered}
    for variant in item.variants:
        costs = (own[edit.positions] * max(1 - (edit.effect.layer + 1) / layers, _LEAST_DEPTH) for edit in variant)
        yield max(costs, default=0.0)


def _steered_alike(item: Item, other: Item, steered: set[Positions]) -> int:
    """How many tokens both start with that are also steered alike: positions may count from either's end."""
    alike = common_prefix(item.context, other.context)
    for positions in steered:
        mine, theirs = (set(positions.resolve(len(one.context))) for one in (item, other))
        alike = min([alike, *(mine ^ theirs)])
    return alike
