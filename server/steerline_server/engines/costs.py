"""What items take of a batch's token budget, on an engine that shares work and on one that does not."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_server.engines.choices import choice_tree
from steerline_server.engines.edits.coverage import cover_positions
from steerline_server.engines.items import Item
from steerline_server.engines.tokens import common_prefix

_STEERED_SIZE = 1 / 4  # of a token: steered rows start late and hold no keys for long, so batches of them are large


class Cost(NamedTuple):
    size: float  # rows, which take memory
    work: float  # tokens through the whole model, and never less than the size


class Costs(ABC):
    """`after` is the item that comes before this one in its batch."""

    @abstractmethod
    def common(self, item: Item, after: Item | None) -> int:
        """The tokens that all of the item's cases share."""

    @abstractmethod
    def by_case(self, item: Item, after: Item | None) -> NDArray[np.float64]:
        """[2, cases]: the size and the work that each adds to those."""

    @abstractmethod
    def steered_alike(self, item: Item, after: Item) -> float:
        """The share of the steered tokens that only one of two items need compute; 0 if their cases differ."""

    def of(self, items: Sequence[Item], after: Item | None = None) -> Cost:
        following = list(zip(items, [after, *items], strict=False))
        common = sum(self.common(*pair) for pair in following)
        size, work = np.concatenate([self.by_case(*pair) for pair in following], axis=1).sum(axis=1).tolist()
        return Cost(max(common + size, 1), max(common + work, 1))


class UnsharedCosts(Costs):
    """Each case and each branch of the choices is a pass over the whole prompt."""

    def common(self, item: Item, after: Item | None) -> int:
        return 0

    def by_case(self, item: Item, after: Item | None) -> NDArray[np.float64]:
        tree = choice_tree(item.endings)
        parents = set(tree.parents)
        tokens = sum(len(item.tokens) + len(path) for node, path in enumerate(tree.paths) if node not in parents)
        return np.full((2, len(item.cases)), float(tokens))

    def steered_alike(self, item: Item, after: Item) -> float:
        return 0


class SharedCosts(Costs):
    """Prefixes are computed once, and a steered row passes through only the layers above its steer."""

    def __init__(self, layers: int) -> None:
        self._layers = layers

    def common(self, item: Item, after: Item | None) -> int:
        return _rows(item) - (common_prefix(item.tokens, after.tokens) if after else 0)

    def by_case(self, item: Item, after: Item | None) -> NDArray[np.float64]:
        """The first case is a background, whose rows the others share as far as they can."""
        costs = np.zeros((2, len(item.cases)))
        if steered := item.cases.positions:
            alike = _alike(item, after) if after and after.cases == item.cases else 0
            own = np.array([_rows(item) - max(at, alike) for at in cover_positions(steered, len(item.tokens)).firsts])
            case, positions, fork_layer = item.cases.own_edits
            np.maximum.at(costs[0], case, own[positions] * _STEERED_SIZE)
            np.maximum.at(
                costs[1], case, own[positions] * np.maximum(1 - (fork_layer + 1) / self._layers, _STEERED_SIZE)
            )
        return costs

    def steered_alike(self, item: Item, after: Item) -> float:
        if after.cases != item.cases:
            return 0
        first = min(cover_positions(item.cases.positions, len(item.tokens)).firsts, default=0)
        return (_alike(item, after) - first) / max(len(item.tokens) - first, 1)


def unshared_tokens(item: Item) -> int:
    """The work of running each case and choice alone."""
    return len(item.cases) * sum(len(item.tokens) + len(choice) - 1 for choice in item.endings or [(0,)])


def _rows(item: Item) -> int:
    return len(item.tokens) + len(choice_tree(item.endings).paths) - 1


def _alike(item: Item, other: Item) -> int:
    """How many tokens both start with that are also steered alike: positions may count from either's end."""
    mine, theirs = (cover_positions(item.cases.positions, len(one.tokens)) for one in (item, other))
    parting = (at for at in (*mine.starts, *theirs.starts) if mine.at(at) != theirs.at(at))
    return min([common_prefix(item.tokens, other.tokens), *parting])
