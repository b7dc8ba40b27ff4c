"""What the plain path keeps of generations between their steps: their room, and their rows of the model's caches."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from steerline_server.engines.generation import Generation
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.plain.batching import Decoding, TokenBudget
from steerline_server.engines.torch.plain.caches import CachedRows, CachedTexts, move_rows
from steerline_server.engines.torch.readouts.sampler import Sampler


class PlainStream:
    """The plain path's `Stream`."""

    def __init__(self, generation: Generation, cohorts: "Cohorts", sampler: Sampler) -> None:
        self.generation = generation
        self.sampler = sampler
        self.cohort: _Cohort | None = None
        self.most_together = sys.maxsize  # generations in one step with it. A lack of memory lowers that.
        self._cohorts = cohorts
        self._budget = cohorts.budget
        self._tokens_with_room = 0
        self._reserved = 0  # of the budget: for those tokens, and for its states

    @property
    def cached_tokens(self) -> int:
        if self.cohort is None:
            return 0
        return self.cohort.cached.lengths[self.cohort.rows[self]]

    def decoding(self) -> Decoding:
        assert self.cohort is not None
        return Decoding(self.cached_tokens, max(self.cohort.cached.lengths) - self.cached_tokens, self.most_together)

    def admit(self, tokens: Ids) -> bool:
        return self.grow(tokens)

    def grow(self, tokens: Ids) -> bool:
        if len(tokens) <= self._tokens_with_room:
            return True
        wanted_tokens = self.generation.tokens_to_reserve(len(tokens))
        # A generation whose tokens fit in the budget can always run alone, whatever its states take.
        wanted = min(wanted_tokens + self._budget.state_tokens, self._budget.capacity)
        if not self._cohorts.make_room(wanted - self._reserved):
            return False
        self._budget.reserved += wanted - self._reserved
        self._reserved = wanted
        self._tokens_with_room = wanted_tokens
        return True

    def ready(self, tokens: Ids) -> int:
        return len(tokens) - 1  # not every cache can take a prompt in parts, so the first decode step is fed all of it

    def release(self) -> None:
        self._budget.reserved -= self._reserved
        self._reserved = 0
        self._tokens_with_room = 0
        self._cohorts.drop(self)


@dataclass(eq=False)
class _Cohort:
    """Streams whose tokens are in one cache. While they step together, nothing of it is copied."""

    cached: CachedTexts
    rows: dict[PlainStream, int]  # those with the same prefix may have the same row, until their first step

    @property
    def used_rows(self) -> CachedRows:
        return CachedRows(self.cached, sorted(set(self.rows.values())))

    def places_among_used_rows(self) -> dict[PlainStream, int]:
        used = self.used_rows.rows
        return {stream: used.index(row) for stream, row in self.rows.items()}

    def rows_of(self, streams: Sequence[PlainStream]) -> CachedRows:
        return CachedRows(self.cached, [self.rows[stream] for stream in streams])

    def padding(self, state_tokens: int) -> int:
        """Returns the room, in tokens, that the cache takes beyond its streams' own tokens and states."""
        lengths = self.cached.lengths
        held = len(lengths) * (max(lengths) + state_tokens)
        return held - sum(lengths[row] + state_tokens for row in self.used_rows.rows)


class TakenCache(NamedTuple):
    streams: list[PlainStream]  # in the order of its rows
    cached: CachedTexts


class Cohorts:
    """The caches of all generations. Whatever they hold that no stream has reserved counts as the budget's `padding`.

    Freeing a row means moving all the others. So the row of a stream that has left stays, and counts, until the others
    take their next step or its room is wanted.
    """

    def __init__(self, budget: TokenBudget) -> None:
        self.budget = budget
        self._paddings: dict[_Cohort, int] = {}  # each cohort's part of the budget's `padding`

    def keep(self, cached: CachedTexts, rows: Mapping[PlainStream, int]) -> None:
        """Gives each stream, which has none, its row of the cache."""
        cohort = _Cohort(cached, dict(rows))
        for stream in rows:
            stream.cohort = cohort
        self._recount(cohort)

    def drop(self, stream: PlainStream) -> None:
        """Leaves the stream without a cache."""
        if cohort := stream.cohort:
            stream.cohort = None
            del cohort.rows[stream]
            self._recount(cohort)

    def take(self, streams: Sequence[PlainStream]) -> TakenCache:
        """Returns one cache of just these streams' tokens, which a pass may write to. They are left without any."""
        wanted = set(streams)
        taken: list[PlainStream] = []
        sources = []
        staying = []
        for cohort in dict.fromkeys(stream.cohort for stream in streams):
            assert cohort is not None
            members = sorted(cohort.rows, key=cohort.rows.__getitem__)
            leaving = [stream for stream in members if stream in wanted]
            taken += leaving
            sources.append(cohort.rows_of(leaving))
            if len(leaving) < len(members):
                staying.append(_Cohort(cohort.cached, {one: cohort.rows[one] for one in members if one not in wanted}))
            self._dissolve(cohort)

        first = sources[0]
        is_one_whole_cache = len(sources) == 1 and first.rows == list(range(len(first.texts.lengths)))
        if is_one_whole_cache and not staying:
            return TakenCache(taken, first.texts)
        joined, *left_behind = move_rows([sources, *([cohort.used_rows] for cohort in staying)])
        for cohort, cached in zip(staying, left_behind, strict=True):
            self.keep(cached, cohort.places_among_used_rows())
        return TakenCache(taken, joined)

    def make_room(self, tokens: int) -> bool:
        """Frees unused rows until so many tokens are spare, and says whether they are."""
        for cohort in list(self._paddings):
            if tokens > self.budget.spare and len(cohort.used_rows.rows) < len(cohort.cached.lengths):
                self._free_unused_rows(cohort)
        return tokens <= self.budget.spare

    def _free_unused_rows(self, cohort: _Cohort) -> None:
        used_rows = cohort.used_rows
        places = cohort.places_among_used_rows()
        self._dissolve(cohort)
        try:
            [cached] = move_rows([[used_rows]])
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                return  # all of the cache is freed then, and its streams compute their tokens again
            raise
        self.keep(cached, places)

    def _dissolve(self, cohort: _Cohort) -> None:
        """Leaves all of its streams without a cache, so that none has a broken one if a move or a pass fails."""
        for stream in cohort.rows:
            stream.cohort = None
        cohort.rows.clear()
        self._recount(cohort)

    def _recount(self, cohort: _Cohort) -> None:
        self.budget.padding -= self._paddings.pop(cohort, 0)
        if cohort.rows:
            self._paddings[cohort] = cohort.padding(self.budget.state_tokens)
            self.budget.padding += self._paddings[cohort]
