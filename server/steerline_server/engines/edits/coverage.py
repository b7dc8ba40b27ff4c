"""Which edits act on which tokens, and in what order. Every executor asks here."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from steerline_data.positions import Positions
from steerline_server.engines.edits.edit import Case


@dataclass(frozen=True, slots=True)
class Coverage:
    """Runs of positions that are edited alike. The last run starts where the prompt ends, and has no end."""

    starts: tuple[int, ...]
    edits: tuple[tuple[int, ...], ...]  # for each run, the indices of the edits that cover it, in the order they act
    firsts: tuple[int, ...]  # for each edit, the first position that it covers

    def at(self, position: int) -> tuple[int, ...]:
        return self.edits[bisect_right(self.starts, position) - 1]

    def runs(self, start: int, stop: int) -> Iterator[tuple[range, tuple[int, ...]]]:
        """The positions from `start` to `stop`, cut where their edits change."""
        for begin, end, edits in zip(self.starts, (*self.starts[1:], stop), self.edits, strict=True):
            if span := range(max(begin, start), min(end, stop)):
                yield span, edits


def cover(case: Case, prompt_length: int) -> Coverage:
    return cover_positions(tuple(edit.positions for edit in case), prompt_length)


@lru_cache(maxsize=4096)
def cover_positions(positions: Sequence[Positions], prompt_length: int) -> Coverage:
    """For edits with these positions, in this order."""
    spans = {one: one.ranges(prompt_length) for one in set(positions)}
    bounds = {bound for its in spans.values() for span in its for bound in (span.start, span.stop)}
    starts = sorted(bounds | {0, prompt_length})
    covered = {
        one: {at for at in starts if any(at in span for span in its) or (one.after_prompt and at == prompt_length)}
        for one, its in spans.items()
    }
    return Coverage(
        starts=tuple(starts),
        edits=tuple(tuple(index for index, one in enumerate(positions) if at in covered[one]) for at in starts),
        firsts=tuple(min(covered[one], default=prompt_length) for one in positions),
    )
