"""What the plain path keeps of generations between their steps: their room, and their rows of the model's caches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from steerline_server.engines.generation import Generation
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.plain.batching import TokenBudget
from steerline_server.engines.torch.plain.caches import CachedRows, CachedTexts, copy_rows
from steerline_server.engines.torch.readouts.sampler import Sampler


class PlainStream:
    """The plain path's `Stream`."""

    def __init__(self, generation: Generation, budget: TokenBudget, sampler: Sampler) -> None:
        self.generation = generation
        self.sampler = sampler
        self.cohort: _Cohort | None = None
        self._budget = budget
        self._reserved_tokens = 0

    @property
    def cached_tokens(self) -> int:
        if self.cohort is None:
            return 0
        return self.cohort.cached.lengths[self.cohort.rows[self]]

    def admit(self, tokens: Ids) -> bool:
        return self.grow(tokens)

    def grow(self, tokens: Ids) -> bool:
        if len(tokens) <= self._reserved_tokens:
            return True
        more = self.generation.tokens_to_reserve(len(tokens)) - self._reserved_tokens
        if more > self._budget.spare:
            return False
        self._budget.reserved += more
        self._reserved_tokens += more
        return True

    def ready(self, tokens: Ids) -> int:
        return len(tokens) - 1  # not every cache can take a prompt in parts, so the first decode step is fed all of it

    def release(self) -> None:
        self._budget.reserved -= self._reserved_tokens
        self._reserved_tokens = 0
        self.drop_cache()

    def drop_cache(self) -> None:
        if self.cohort is not None:
            del self.cohort.rows[self]
            self.cohort = None


@dataclass(eq=False)
class _Cohort:
    """Streams whose tokens are in one cache. While they step together, nothing of it is copied."""

    cached: CachedTexts
    rows: dict[PlainStream, int]  # those with the same prefix may have the same row, until their first step


class TakenCache(NamedTuple):
    streams: list[PlainStream]  # in the order of its rows
    cached: CachedTexts


def keep_cache(cached: CachedTexts, rows: Mapping[PlainStream, int]) -> None:
    """Gives each stream its row of the cache, in place of any that it has."""
    cohort = _Cohort(cached, dict(rows))
    for stream in cohort.rows:
        stream.drop_cache()
        stream.cohort = cohort


def take_cache(streams: Sequence[PlainStream]) -> TakenCache:
    """Returns one cache of just these streams' tokens, which a pass may write to. They are left without any."""
    by_cohort: dict[_Cohort, list[PlainStream]] = defaultdict(list)
    for stream in streams:
        assert stream.cohort is not None
        by_cohort[stream.cohort].append(stream)
    sources = []
    for cohort, members in by_cohort.items():
        members.sort(key=cohort.rows.__getitem__)
        sources.append(CachedRows(cohort.cached, [cohort.rows[stream] for stream in members]))
    for stream in streams:
        stream.drop_cache()

    staying = [cohort for cohort in by_cohort if cohort.rows]
    first = sources[0]
    is_one_whole_cache = len(sources) == 1 and first.rows == list(range(len(first.texts.lengths)))
    cached = first.texts if is_one_whole_cache and not staying else copy_rows(sources)
    for cohort in staying:
        _drop_unused_rows(cohort)
    return TakenCache([stream for members in by_cohort.values() for stream in members], cached)


def _drop_unused_rows(cohort: _Cohort) -> None:
    """Otherwise a stream that waits for its reader would hold on to the rows of all that have gone on."""
    used = sorted(set(cohort.rows.values()))
    if len(used) < len(cohort.cached.lengths):
        cohort.cached = copy_rows([CachedRows(cohort.cached, used)])
        cohort.rows = {stream: used.index(row) for stream, row in cohort.rows.items()}
