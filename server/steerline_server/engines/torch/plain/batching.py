"""Which texts may be in one pass of the plain path, by their lengths, the model's sharing and the room for caches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from steerline_server.engines.base import ModelInfo
from steerline_server.engines.torch.plain.prefixes import PASS_TOKENS
from steerline_server.engines.torch.plain.sharing import Sharing

Entry = TypeVar("Entry")
Size = TypeVar("Size")

_PADDED_TOKENS = 2048  # that one pass is fed
_MOST_COPIES = 128  # of cached prefixes, in one pass. More are no faster on a CPU.
_SHORT_TEXT = 512  # tokens, up to which attention to a cache's padding takes little of a step's time


@dataclass
class TokenBudget:
    """The tokens that the model's own caches may hold together."""

    capacity: int
    token_bytes: int
    reserved: int = 0  # by generations

    @property
    def spare(self) -> int:
        return self.capacity - self.reserved


class Extent(NamedTuple):
    """A text's tokens, in two parts. One pass ends or starts between them."""

    cached: int
    rest: int = 0


class Batching:
    """Each method cuts entries into the batches of one kind of pass. An entry that fits none has a batch to itself."""

    def __init__(self, model: ModelInfo, sharing: Sharing, budget: TokenBudget) -> None:
        self._model = model
        self._sharing = sharing
        self._budget = budget

    def may_split(self, extent: Extent) -> bool:
        """Says whether a text's rest may be run on a copy of its cached start."""
        is_long = self._model.is_past_rope_switch
        can_go_on = self._sharing.several_tokens or extent.rest == 1
        return self._sharing.copies and can_go_on and is_long(extent.cached) == is_long(sum(extent))

    def uncached(self, lengths: Mapping[Entry, int]) -> Iterator[list[Entry]]:
        """For whole texts, which are padded on the right. A batch's first is its longest."""
        is_long = self._model.is_past_rope_switch

        def fit(batch: Sequence[int]) -> bool:
            return len(batch) * batch[0] <= _PADDED_TOKENS and is_long(batch[-1]) == is_long(batch[0])

        return _batches(lengths, sorted(lengths, key=lengths.__getitem__, reverse=True), fit)

    def prefills(self, extents: Mapping[Entry, Extent]) -> Iterator[list[Entry]]:
        """For passes that fill a cache, which is padded on the left."""

        def fit(batch: Sequence[Extent]) -> bool:
            lengths = [extent.cached for extent in batch]
            return _pads_little(lengths) and self._may_be_in_one_cache(batch) and self._has_room(batch)

        return _batches(extents, sorted(extents, key=extents.__getitem__, reverse=True), fit)

    def rests(self, extents: Mapping[Entry, Extent]) -> Iterator[list[Entry]]:
        """For passes on copies of the rows of one prefill's cache, which are padded on the right."""

        def fit(batch: Sequence[Extent]) -> bool:
            lengths = [extent.rest for extent in batch]
            return len(batch) <= _MOST_COPIES and _pads_little(lengths) and self._has_room(batch)

        return _batches(extents, sorted(extents, key=lambda entry: extents[entry].rest, reverse=True), fit)

    def decode_steps(self, lengths: Mapping[Entry, int]) -> Iterator[list[Entry]]:
        """For generations with so many cached tokens. Their padding takes only room that none has reserved."""
        spare = self._budget.spare

        def fit(batch: Sequence[int]) -> bool:
            longest = batch[0]
            is_worth_it = longest <= _SHORT_TEXT or 2 * batch[-1] >= longest
            ends = [Extent(longest, rest=1), Extent(batch[-1], rest=1)]
            return is_worth_it and self._may_be_in_one_cache(ends) and _padding(batch) <= spare

        for batch in _batches(lengths, sorted(lengths, key=lengths.__getitem__, reverse=True), fit):
            spare -= _padding([lengths[entry] for entry in batch])
            yield batch

    def _may_be_in_one_cache(self, batch: Sequence[Extent]) -> bool:
        """The first has the most cached tokens, and the last the fewest."""
        longest = batch[0]
        shortest = batch[-1]
        if longest.cached == shortest.cached:
            return self._sharing.copies
        is_long = self._model.is_past_rope_switch
        fits_model = _padded_width(batch) <= self._model.max_tokens
        return self._sharing.padding and fits_model and is_long(sum(longest)) == is_long(sum(shortest))

    def _has_room(self, batch: Sequence[Extent]) -> bool:
        """A prefill's cache and its copies are there at the same time, so each may take half of the spare room."""
        token_bytes = self._budget.token_bytes
        text_bytes = self._sharing.state_bytes + _padded_width(batch) * token_bytes
        return len(batch) * text_bytes <= self._budget.spare * token_bytes / 2


def _batches(
    sizes: Mapping[Entry, Size], in_order: Iterable[Entry], fit: Callable[[Sequence[Size]], bool]
) -> Iterator[list[Entry]]:
    """Yields runs of the entries, each as long as their sizes `fit` together."""
    batch: list[Entry] = []
    batch_sizes: list[Size] = []
    for entry in in_order:
        if batch and not fit([*batch_sizes, sizes[entry]]):
            yield batch
            batch = []
            batch_sizes = []
        batch.append(entry)
        batch_sizes.append(sizes[entry])
    if batch:
        yield batch


def _pads_little(lengths: Sequence[int]) -> bool:
    """Says whether one pass should be fed texts of these lengths, which descend."""
    is_worth_it = 2 * lengths[-1] >= lengths[0] or _padding(lengths) <= PASS_TOKENS
    return is_worth_it and len(lengths) * lengths[0] <= _PADDED_TOKENS


def _padding(lengths: Sequence[int]) -> int:
    return len(lengths) * lengths[0] - sum(lengths)


def _padded_width(batch: Sequence[Extent]) -> int:
    return max(extent.cached for extent in batch) + max(extent.rest for extent in batch)
