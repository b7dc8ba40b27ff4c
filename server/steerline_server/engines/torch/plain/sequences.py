"""The sequences that an item takes on the plain path."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.items import Item
from steerline_server.engines.planner.indices import Rows
from steerline_server.engines.readouts.base import Readout
from steerline_server.engines.tokens import Ids


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """An item's tokens under one case, followed by one of its continuations or by none."""

    item: Item
    case: Case
    tokens: Ids
    first_row: int  # its token at position p is the row `first_row + p`


class _Token(NamedTuple):
    """Names a token of one case, from the item's last on. Whatever continuations have it share its state."""

    path: Ids  # from the item's end to it; empty for the item's last token
    is_long: bool  # whether its sequence is past LongRoPE's switch


class Sequences:
    """Lays items out as sequences. Their rows are numbered through all of the sequences, in the order of `all`."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self.all: list[TokenSequence] = []
        self._row_count = 0

    def add(self, item: Item) -> list[Rows]:
        """Adds the item's sequences. Returns, for each readout, the rows [cases, sites, tokens] that it reads."""
        rows_of_cases = [self._add_case(item, case) for case in item.cases]
        rows = []
        for readout in item.readouts:
            by_case = np.array([self._rows_read(readout, item, row_of) for row_of in rows_of_cases], np.int64)
            sites = len(readout.sites_read(self._model.layers))
            rows.append(by_case[:, None].repeat(sites, axis=1))  # a row passes every site
        return rows

    def _add_case(self, item: Item, case: Case) -> dict[_Token, int]:
        """Adds the sequences that one case needs, and returns the row of each token in the first one that has it."""
        continuations = sorted(item.continuations, key=len, reverse=True)  # a long one may hold a shorter
        if any(readout.positions_read for readout in item.readouts):
            continuations.append(())
        row_of: dict[_Token, int] = {}
        for continuation in continuations:
            tokens = self._tokens_along(item, continuation)
            if tokens[-1] in row_of:
                continue
            sequence = TokenSequence(item, case, item.tokens + continuation, self._row_count)
            self.all.append(sequence)
            self._row_count += len(sequence.tokens)
            last_item_row = sequence.first_row + len(item.tokens) - 1
            for row, token in enumerate(tokens, last_item_row):
                row_of.setdefault(token, row)
        return row_of

    def _rows_read(self, readout: Readout, item: Item, row_of: dict[_Token, int]) -> list[int]:
        rows: list[int] = []
        if readout.positions_read:
            [last_token] = self._tokens_along(item, continuation=())
            first_row = row_of[last_token] - (len(item.tokens) - 1)
            rows += [first_row + position for position in readout.positions_read]
        for continuation in readout.continuations:
            rows += [row_of[token] for token in self._tokens_along(item, continuation)]
        return rows

    def _tokens_along(self, item: Item, continuation: Ids) -> list[_Token]:
        """Lists the item's last token and then the continuation's, as they are when that continuation runs alone."""
        is_long = self._model.is_past_rope_switch(len(item.tokens) + len(continuation))
        return [_Token(continuation[:length], is_long) for length in range(len(continuation) + 1)]
