"""What the hooks are to do in one step, as a table of integers that has a row for each of the step's tokens.

Each site has a run of columns. Its first is where the token's state is kept (`kept_states.py`). The others are the
effects that act on the token, turn by turn (`effect_table.py`). A turn has one column or, at `heads`, one for the whole
site and then one for each head. With two turns, and two heads:

    site      heads                                                  resid_post
    column    kept   whole  head 0  head 1   whole  head 0  head 1   kept   turn 0  turn 1

Nearly all of the table is 0, which means nothing to do. So it travels as a list of its other entries.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from steerline_data.sites import Site
from steerline_server.engines.torch.copies import upload

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class StepBatch:
    """The requests of one of vLLM's steps. Each has a row for each of its tokens, after the previous request's rows."""

    request_ids: Sequence[str]
    row_counts: Integers  # [requests]
    first_positions: Integers  # [requests]: the position in its sequence of each request's first row

    def spans(self) -> list["RequestSpan"]:
        first_rows = self.row_counts.cumsum() - self.row_counts
        stops = self.first_positions + self.row_counts
        return list(map(RequestSpan, first_rows.tolist(), self.first_positions.tolist(), stops.tolist()))


class RequestSpan(NamedTuple):
    """The part of a request's sequence that a step computes."""

    first_row: int
    start: int  # a position, as is the next
    stop: int

    def rows(self, positions: Sequence[int]) -> Integers:
        return np.array(positions, np.int64) + (self.first_row - self.start)


class Entries(NamedTuple):
    """Each array is [entries]."""

    rows: Integers
    columns: Integers
    values: Integers

    @classmethod
    def joined(cls, parts: Sequence["Entries"]) -> "Entries":
        if not parts:
            return NO_ENTRIES
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


NO_ENTRIES = Entries(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64))


class SiteColumns(NamedTuple):
    kept: int  # its first column
    heads: int  # 0 at any site but `heads`
    stop: int

    @property
    def turn_width(self) -> int:
        return 1 + self.heads

    def offset_of(self, site: Site, turn: int) -> int:
        """Returns how far an edit's column is from the first of the site's columns of effects."""
        offset_in_turn = 1 + site.heads[0] if site.heads else 0
        return turn * self.turn_width + offset_in_turn

    def column_of(self, site: Site, turn: int) -> int:
        return self.kept + 1 + self.offset_of(site, turn)


class SiteWork(NamedTuple):
    """One site's part of the table, for some of the step's tokens."""

    kept_at: torch.Tensor | None  # [tokens]; None if no state is kept
    effects: torch.Tensor  # [tokens, turns, 1 + heads]
    only_adds: bool = False  # whether it is known that a shorter formula serves all the effects

    @property
    def heads(self) -> int:
        return self.effects.shape[2] - 1

    def of_tokens(self, run: slice) -> "SiteWork":
        kept_at = None if self.kept_at is None else self.kept_at[run]
        return SiteWork(kept_at, self.effects[run], self.only_adds)


class BusyRows(NamedTuple):
    rows: torch.Tensor  # [rows]: those of the step that have work at a site
    work: SiteWork  # for those rows, with only the turns that are in use


class StepTable:
    """A hook that Python runs is given only the rows that concern it.

    A CUDA graph replays the same kernels on the same memory. So for steps as short as its are, the whole table lies in
    one tensor, which is allocated once.
    """

    def __init__(
        self, sites: Sequence[Site], heads: int, max_steers: int, graph_tokens: int, device: torch.device
    ) -> None:
        self.graph_tokens = graph_tokens
        self.columns: dict[Site, SiteColumns] = {}  # by each whole site that this worker has
        first = 0
        for site in sites:
            own_heads = heads if site.component == "heads" else 0
            stop = first + 1 + max_steers * (1 + own_heads)
            self.columns[site] = SiteColumns(first, own_heads, stop)
            first = stop
        self._site_stops = np.array([columns.stop for columns in self.columns.values()])
        self._device = device
        self._whole = torch.zeros(graph_tokens, first, dtype=torch.int32, device=device)
        self._whole_is_blank = True
        self._in_step = False  # and in one that is too long for the whole table
        # The rest describes the latest such step. While the same requests generate, the next is just like it.
        self._entries = NO_ENTRIES
        self._only_adds = False
        self._busy_rows: dict[Site, BusyRows] = {}  # for each site that has any

    def fill(self, entries: Entries, tokens: int, only_adds: bool) -> None:
        """Sets the table for a step of so many tokens. `only_adds` holds for all of its effects, or is False."""
        self._in_step = tokens > self.graph_tokens
        if not self._in_step:
            self._fill_whole(entries)
        elif only_adds != self._only_adds or not all(map(np.array_equal, entries, self._entries)):
            self._entries = entries
            self._only_adds = only_adds
            self._busy_rows = dict(self._by_site(entries))

    def end_step(self) -> None:
        """Keeps its rows from being taken for those of a warm-up, which has no `fill`."""
        self._in_step = False

    def busy_rows(self, site: Site) -> BusyRows | None:
        return self._busy_rows.get(site) if self._in_step else None

    def of_all_rows(self, site: Site, tokens: int) -> SiteWork:
        """Returns views of the whole table, for a step of at most `graph_tokens`."""
        columns = self.columns[site]
        effects = self._whole[:tokens, columns.kept + 1 : columns.stop]
        return SiteWork(self._whole[:tokens, columns.kept], effects.unflatten(1, (-1, columns.turn_width)))

    def _fill_whole(self, entries: Entries) -> None:
        if not self._whole_is_blank:
            self._whole.zero_()
        self._whole_is_blank = not len(entries.rows)
        if not self._whole_is_blank:
            rows, columns, values = upload(np.stack(entries), self._device)
            self._whole[rows, columns] = values.int()

    def _by_site(self, entries: Entries) -> Iterator[tuple[Site, BusyRows]]:
        order = np.argsort(entries.columns)
        stops = entries.columns[order].searchsorted(self._site_stops).tolist()
        for (site, columns), start, stop in zip(self.columns.items(), [0, *stops[:-1]], stops, strict=True):
            if start < stop:
                own = order[start:stop]
                yield (
                    site,
                    self._of_site(Entries(entries.rows[own], entries.columns[own], entries.values[own]), columns),
                )

    def _of_site(self, entries: Entries, columns: SiteColumns) -> BusyRows:
        """Takes one site's entries, in the order of their columns."""
        rows, row_in_part = np.unique(entries.rows, return_inverse=True)
        column_in_part = entries.columns - columns.kept  # 0 is `kept`, and effects count from 1
        turns = math.ceil(column_in_part[-1] / columns.turn_width)
        part = np.zeros((len(rows), 1 + turns * columns.turn_width), np.int64)
        part[row_in_part, column_in_part] = entries.values

        on_device = upload(part, self._device)
        kept_at = on_device[:, 0] if column_in_part[0] == 0 else None
        effects = on_device[:, 1:].unflatten(1, (turns, columns.turn_width))
        return BusyRows(upload(rows, self._device), SiteWork(kept_at, effects, self._only_adds))
