"""Which edits act on which tokens, and in what order. Every executor asks here."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from steerline_data.positions import Positions
from steerline_server.engines.edits.edit import Case

Covering = tuple[int, ...]  # the places in a case of the edits that act on a token, in the order in which they act


@dataclass(frozen=True, slots=True)
class Coverage:
    """Runs of positions that are edited alike. The last run starts where the prompt ends, and has no end.

    In a prompt of 5 tokens, an edit at "2:" and one at "answer" give:

        starts    0     2      4        5
        edits     ()    (0,)   (0, 1)   (0, 1)        firsts = (2, 4)
    """

    starts: tuple[int, ...]  # for each run
    edits: tuple[Covering, ...]  # for each run
    firsts: tuple[int, ...]  # for each edit, the first position that it covers; the prompt's length if none in it

    def at(self, position: int) -> Covering:
        """Returns the edits that act on the token at this position."""
        return self.edits[bisect_right(self.starts, position) - 1]

    def runs(self, start: int, stop: int) -> Iterator[tuple[range, Covering]]:
        """Yields the positions from `start` to `stop`, cut where their edits change, with those edits."""
        run_stops = (*self.starts[1:], stop)
        for run_start, run_stop, covering in zip(self.starts, run_stops, self.edits, strict=True):
            if positions := range(max(run_start, start), min(run_stop, stop)):
                yield positions, covering


def cover(case: Case, prompt_length: int) -> Coverage:
    return cover_positions(tuple(edit.positions for edit in case), prompt_length)


@lru_cache(maxsize=4096)
def cover_positions(edit_positions: Sequence[Positions], prompt_length: int) -> Coverage:
    """Returns the coverage of edits that have these `positions`, in this order."""
    ranges = {positions: positions.ranges(prompt_length) for positions in set(edit_positions)}
    bounds = {0, prompt_length}
    for covered_ranges in ranges.values():
        for covered in covered_ranges:
            bounds |= {covered.start, covered.stop}
    starts = sorted(bounds)

    covered_starts: dict[Positions, set[int]] = {}
    for positions, covered_ranges in ranges.items():
        covered_starts[positions] = {start for start in starts if any(start in covered for covered in covered_ranges)}
        if positions.after_prompt:
            covered_starts[positions].add(prompt_length)

    def covering(start: int) -> Covering:
        return tuple(place for place, positions in enumerate(edit_positions) if start in covered_starts[positions])

    return Coverage(
        starts=tuple(starts),
        edits=tuple(map(covering, starts)),
        firsts=tuple(min(covered_starts[positions], default=prompt_length) for positions in edit_positions),
    )
