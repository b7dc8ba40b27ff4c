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
# A pass on copies holds one layer of their cache at a time. Its block makes more arrays of that size: it appends the
# new keys, and repeats them for each query head of a group. So room is kept for this many, as an estimate.
_ARRAYS_PER_COPIED_LAYER = 8
_SHORT_TEXT = 512  # tokens, up to which attention to a cache's padding takes little of a step's time


@dataclass
class TokenBudget:
    """The tokens that the model's own caches may hold together."""

    capacity: int
    token_bytes: int
    state_tokens: int  # as many as take the room of one text's recurrent and convolution states
    reserved: int = 0  # by generations, for their own tokens and states
    padding: int = 0  # what their caches hold besides: padding, and the rows of generations that have left

    @property
    def used(self) -> int:
        return self.reserved + self.padding

    @property
    def spare(self) -> int:
        return self.capacity - self.used


class Split(NamedTuple):
    """The tokens of a text that one pass puts in a cache, and those that later passes go on with."""

    prefix: int
    rest: int


class Scored(NamedTuple):
    """A sequence whose pass keeps no cache."""

    fed_tokens: int
    fork_layer: int


class Decoding(NamedTuple):
    """A generation whose tokens are all cached but the last."""

    cached_tokens: int
    padding: int  # of its row, in the cache that it has now
    most_together: int  # generations in a pass that it is in


class Batching:
    """Each method cuts entries into the batches of one kind of pass. An entry that fits none has a batch to itself."""

    def __init__(self, model: ModelInfo, sharing: Sharing, budget: TokenBudget) -> None:
        self._model = model
        self.sharing = sharing
        self._budget = budget

    def may_split(self, split: Split) -> bool:
        """Says whether a text's rest may be run on a copy of its cached prefix."""
        is_long = self._model.is_past_rope_switch
        can_go_on = self.sharing.several_tokens or split.rest == 1
        return self.sharing.copies and can_go_on and is_long(split.prefix) == is_long(split.prefix + split.rest)

    def uncached(self, sequences: Mapping[Entry, Scored]) -> Iterator[list[Entry]]:
        """For whole texts, which are padded on the right."""
        is_long = self._model.is_past_rope_switch

        def fit(batch: Sequence[Scored]) -> bool:
            width = batch[0].fed_tokens
            return len(batch) * width <= _PADDED_TOKENS and is_long(batch[-1].fed_tokens) == is_long(width)

        return _batches(sequences, _by_length_and_fork_layer(sequences), fit)

    def prefills(self, splits: Mapping[Entry, Split]) -> Iterator[list[Entry]]:
        """For passes that fill a cache, which is padded on the left."""

        def fit(batch: Sequence[Split]) -> bool:
            lengths = [split.prefix for split in batch]
            width = lengths[0] + max(split.rest for split in batch)
            has_room = self._has_room(len(batch) * (width + self._budget.state_tokens))
            return has_room and _pads_little(lengths) and self._may_be_in_one_cache(lengths, width)

        return _batches(splits, sorted(splits, key=splits.__getitem__, reverse=True), fit)

    def rests(self, sequences: Mapping[Entry, Scored], cache_width: int) -> Iterator[list[Entry]]:
        """As `uncached`, for passes on copies of the rows of one prefill's cache."""
        most_copies = _MOST_CPU_COPIES if self._model.device == "cpu" else _MOST_GPU_COPIES
        share_held_at_once = min(_ARRAYS_PER_COPIED_LAYER / self._model.layers, 1)

        def fit(batch: Sequence[Scored]) -> bool:
            lengths = [sequence.fed_tokens for sequence in batch]
            whole_copies = len(batch) * (cache_width + lengths[0] + self._budget.state_tokens)
            has_room = self._has_room(share_held_at_once * whole_copies)
            return has_room and len(batch) <= most_copies and _pads_little(lengths)

        return _batches(sequences, _by_length_and_fork_layer(sequences), fit)

    def decode_steps(self, generations: Mapping[Entry, Decoding]) -> Iterator[list[Entry]]:
        """For one more token of each. Run a batch before asking for the next, since its padding takes spare room."""

        def fit(batch: Sequence[Decoding]) -> bool:
            lengths = [generation.cached_tokens for generation in batch]
            is_worth_it = lengths[0] <= _SHORT_TEXT or 2 * lengths[-1] >= lengths[0]
            new_padding = _padding(lengths) - sum(generation.padding for generation in batch)
            has_room = new_padding <= max(self._budget.spare, 0)
            are_few_enough = len(batch) <= min(generation.most_together for generation in batch)
            return is_worth_it and has_room and are_few_enough and self._may_be_in_one_cache(lengths, lengths[0] + 1)

        return _batches(generations, sorted(generations, key=generations.__getitem__, reverse=True), fit)

    def _may_be_in_one_cache(self, lengths: Sequence[int], width: int) -> bool:
        """The cached texts' `lengths` descend, and the cache will grow to `width` columns."""
        if lengths[0] == lengths[-1]:
            return self.sharing.copies
        is_long = self._model.is_past_rope_switch
        may_pad = width <= min(self.sharing.padded_width, self._model.max_tokens)
        return may_pad and is_long(lengths[0]) == is_long(lengths[-1])

    def _has_room(self, tokens: float) -> bool:
        """Copies and their source each get half of the spare room."""
        return tokens <= self._budget.spare / 2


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


def _by_length_and_fork_layer(sequences: Mapping[Entry, Scored]) -> list[Entry]:
    """Puts the longest first, and of equally long ones, those that fork lowest.

    A sequence that starts late is as long as its twin and forks above it, so it never comes before it.
    """
    return sorted(sequences, key=lambda entry: (-sequences[entry].fed_tokens, sequences[entry].fork_layer))


def _pads_little(lengths: Sequence[int]) -> bool:
    """Says whether one pass should be fed texts of these lengths, which descend."""
    is_worth_it = 2 * lengths[-1] >= lengths[0] or _padding(lengths) <= PASS_TOKENS
    return is_worth_it and len(lengths) * lengths[0] <= _PADDED_TOKENS


def _padding(lengths: Sequence[int]) -> int:
    return len(lengths) * lengths[0] - sum(lengths)
