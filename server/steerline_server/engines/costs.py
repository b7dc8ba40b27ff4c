"""What items take of a batch's token budget, by how much work their engine shares."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_server.engines.edits.coverage import cover_positions
from steerline_server.engines.items import Item
from steerline_server.engines.tokens import common_prefix

# What a steered row counts for, as a share of a token. Such rows start late and hold no keys for long, so a batch can
# have many of them.
_STEERED_SIZE = 1 / 4


class Cost(NamedTuple):
    size: float  # in rows, which take memory
    work: float  # in tokens through the whole model; never less than the size


class CaseCosts(NamedTuple):
    """What each of an item's cases adds to the tokens that they all share."""

    size: NDArray[np.float64]  # [cases]
    work: NDArray[np.float64]  # [cases]


class Costs(ABC):
    """In each method, `previous` is the item that comes before this one in its batch."""

    @abstractmethod
    def common(self, item: Item, previous: Item | None) -> int:
        """Counts the tokens that are computed once for all of the item's cases."""

    @abstractmethod
    def by_case(self, item: Item, previous: Item | None) -> CaseCosts: ...

    @abstractmethod
    def steered_alike(self, item: Item, previous: Item) -> float:
        """Returns the share of the steered tokens that only one of two items need compute; 0 if their cases differ."""

    def of(self, items: Sequence[Item], previous: Item | None = None) -> Cost:
        size = 0.0
        work = 0.0
        for item, before in with_previous(items, previous):
            common = self.common(item, before) + sum(readout.own_work for readout in item.readouts)
            cases = self.by_case(item, before)
            size += common + float(cases.size.sum())
            work += common + float(cases.work.sum())
        return Cost(max(size, 1), max(work, 1))


class UnsharedCosts(Costs):
    """Each case, and each branch of the tree of continuations, is a pass over the whole prompt."""

    def common(self, item: Item, previous: Item | None) -> int:
        return 0

    def by_case(self, item: Item, previous: Item | None) -> CaseCosts:
        tokens = sum(len(item.tokens) + len(branch) for branch in item.tree.branches)
        case_tokens = np.full(len(item.cases), float(tokens))
        return CaseCosts(size=case_tokens, work=case_tokens)

    def steered_alike(self, item: Item, previous: Item) -> float:
        return 0


class CachedPrefixCosts(Costs):
    """A prompt runs once, as far as it is not read. Each case runs from its first steered token, on a copy of that.

    What prompts have in common is left out, since it is shared only where their cases share less.
    """

    def __init__(self, several_tokens: bool) -> None:
        """Without `several_tokens`, only a single token can follow a copy."""
        self._several_tokens = several_tokens

    def common(self, item: Item, previous: Item | None) -> int:
        return int(self._starts(item).max())

    def by_case(self, item: Item, previous: Item | None) -> CaseCosts:
        starts = self._starts(item)
        branches = item.tree.branches
        # A case's branches share its steered tokens too, up to the first that is read.
        unread = item.read_span.start if self._several_tokens else starts
        case_tokens = unread - starts + sum(len(item.tokens) + len(branch) - unread for branch in branches)
        return CaseCosts(size=case_tokens.astype(np.float64), work=case_tokens.astype(np.float64))

    def steered_alike(self, item: Item, previous: Item) -> float:
        return 0

    def _starts(self, item: Item) -> NDArray[np.int64]:
        """Returns, for each case, the first position that it does not share with the first case."""
        starts = np.full(len(item.cases), item.read_span.start)
        edits = item.cases.own_edits
        later = edits.case > 0
        first_steered = np.array(cover_positions(item.cases.positions, len(item.tokens)).firsts, np.int64)
        np.minimum.at(starts, edits.case[later], first_steered[edits.positions[later]])
        if not self._several_tokens:
            starts[starts < item.length_with_tree - 1] = 0
        return starts


class SharedCosts(Costs):
    """Prefixes are computed once, and a steered row passes through only the layers above its steer."""

    def __init__(self, layers: int) -> None:
        self._layers = layers

    def common(self, item: Item, previous: Item | None) -> int:
        if previous is None:
            return item.length_with_tree
        return item.length_with_tree - common_prefix(item.tokens, previous.tokens)

    def by_case(self, item: Item, previous: Item | None) -> CaseCosts:
        """A case costs what its dearest edit does. The edits that it has from the first case count only there."""
        costs = CaseCosts(size=np.zeros(len(item.cases)), work=np.zeros(len(item.cases)))
        if not item.cases.positions:
            return costs
        shared_tokens = 0
        if previous is not None and previous.cases == item.cases:
            shared_tokens = _steered_common_prefix(item, previous)
        first_steered = np.array(cover_positions(item.cases.positions, len(item.tokens)).firsts)
        # One count for each of `cases.positions`.
        steered_tokens = item.length_with_tree - np.maximum(first_steered, shared_tokens)

        edits = item.cases.own_edits
        rows = steered_tokens[edits.positions]
        share_of_layers = 1 - (edits.fork_layer + 1) / self._layers
        np.maximum.at(costs.size, edits.case, rows * _STEERED_SIZE)
        np.maximum.at(costs.work, edits.case, rows * np.maximum(share_of_layers, _STEERED_SIZE))
        return costs

    def steered_alike(self, item: Item, previous: Item) -> float:
        if previous.cases != item.cases:
            return 0
        first_steered = min(cover_positions(item.cases.positions, len(item.tokens)).firsts, default=0)
        shared = _steered_common_prefix(item, previous) - first_steered
        return shared / max(len(item.tokens) - first_steered, 1)


def with_previous(items: Sequence[Item], previous: Item | None = None) -> Iterator[tuple[Item, Item | None]]:
    """Pairs each item with the one before it. The first is paired with `previous`."""
    return zip(items, [previous, *items], strict=False)


def unshared_tokens(item: Item) -> int:
    """Counts the tokens that it would take to run each case and each continuation alone."""
    continuations = item.continuations or ((),)
    return len(item.cases) * sum(len(item.tokens) + len(continuation) for continuation in continuations)


def _steered_common_prefix(item: Item, other: Item) -> int:
    """Counts the tokens that two items with the same cases start with, and that are steered alike in both.

    Positions may count from a prompt's end, so the same token can be steered in one prompt and not in the other.
    """
    coverage = cover_positions(item.cases.positions, len(item.tokens))
    other_coverage = cover_positions(item.cases.positions, len(other.tokens))
    run_starts = (*coverage.starts, *other_coverage.starts)
    differences = [position for position in run_starts if coverage.at(position) != other_coverage.at(position)]
    return min([common_prefix(item.tokens, other.tokens), *differences])
