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
_MOST_CPU_COPIES = 64  # of cached prefixes, in one pass. More are no faster, and start at a lower layer together.
_MOST_GPU_COPIES = 512
_COPIED_LAYERS = 8  # a pass copies one layer of a cache at a time, and a block's work on that takes about so many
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
        self.sharing = sharing
        self._budget = budget

    def may_split(self, extent: Extent) -> bool:
        """Says whether a text's rest may be run on a copy of its cached start."""
        is_long = self._model.is_past_rope_switch
        can_go_on = self.sharing.several_tokens or extent.rest == 1
        return self.sharing.copies and can_go_on and is_long(extent.cached) == is_long(sum(extent))

    def uncached(self, extents: Mapping[Entry, Extent]) -> Iterator[list[Entry]]:
        """For whole texts, which are padded on the right. Equally long ones stay in the order given."""
        is_long = self._model.is_past_rope_switch

        def fit(batch: Sequence[Extent]) -> bool:
            width = batch[0].rest
            return len(batch) * width <= _PADDED_TOKENS and is_long(batch[-1].rest) == is_long(width)

        return _batches(extents, _longest_rest_first(extents), fit)

    def prefills(self, extents: Mapping[Entry, Extent]) -> Iterator[list[Entry]]:
        """For passes that fill a cache, which is padded on the left."""

        def fit(batch: Sequence[Extent]) -> bool:
            lengths = [extent.cached for extent in batch]
            return _pads_little(lengths) and self._may_be_in_one_cache(batch) and self._has_room(batch, share=1)

        return _batches(extents, sorted(extents, key=extents.__getitem__, reverse=True), fit)

    def rests(self, extents: Mapping[Entry, Extent]) -> Iterator[list[Entry]]:
        """As `uncached`, for passes on copies of the rows of one prefill's cache."""
        most_copies = _MOST_CPU_COPIES if self._model.device == "cpu" else _MOST_GPU_COPIES
        share = min(_COPIED_LAYERS / self._model.layers, 1)

        def fit(batch: Sequence[Extent]) -> bool:
            lengths = [extent.rest for extent in batch]
            return len(batch) <= most_copies and _pads_little(lengths) and self._has_room(batch, share)

        return _batches(extents, _longest_rest_first(extents), fit)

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
            return self.sharing.copies
        is_long = self._model.is_past_rope_switch
        may_pad = _padded_width(batch) <= min(self.sharing.padded_width, self._model.max_tokens)
        return may_pad and is_long(sum(longest)) == is_long(sum(shortest))

    def _has_room(self, batch: Sequence[Extent], share: float) -> bool:
        """Says whether a share of their cache fits in half of the spare room. Copies and their source each get half."""
        token_bytes = self._budget.token_bytes
        text_bytes = self.sharing.state_bytes + _padded_width(batch) * token_bytes
        return share * len(batch) * text_bytes <= self._budget.spare * token_bytes / 2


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


def _longest_rest_first(extents: Mapping[Entry, Extent]) -> list[Entry]:
    return sorted(extents, key=lambda entry: -extents[entry].rest)


def _pads_little(lengths: Sequence[int]) -> bool:
    """Says whether one pass should be fed texts of these lengths, which descend."""
    is_worth_it = 2 * lengths[-1] >= lengths[0] or _padding(lengths) <= PASS_TOKENS
    return is_worth_it and len(lengths) * lengths[0] <= _PADDED_TOKENS


def _padding(lengths: Sequence[int]) -> int:
    return len(lengths) * lengths[0] - sum(lengths)


def _padded_width(batch: Sequence[Extent]) -> int:
    return max(extent.cached for extent in batch) + max(extent.rest for extent in batch)
