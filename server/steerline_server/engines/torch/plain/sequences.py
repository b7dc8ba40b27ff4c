"""The sequences that an item takes on the plain path, and the padded batches that they run in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.items import Item
from steerline_server.engines.planner.indices import Rows
from steerline_server.engines.readouts.base import Readout
from steerline_server.engines.tokens import Ids

_PADDED_TOKENS = 2048  # in one batch


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """An item's tokens under one case, followed by one of its continuations or by none."""

    item: Item
    case: Case
    tokens: Ids
    first_row: int  # its token at position p is the row `first_row + p`


class Sequences:
    """Lays items out as sequences. Their rows are numbered through all of the sequences, in the order of `all`."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self.all: list[TokenSequence] = []
        self._row_count = 0

    def add(self, item: Item) -> list[Rows]:
        """Adds the item's sequences. Returns, for each readout, the rows [cases, sites, tokens] that it reads."""
        by_readout: list[list[list[int]]] = [[] for _ in item.readouts]
        for case in item.cases:
            case_sequences: list[TokenSequence] = []
            for continuation in sorted(item.continuations, key=len, reverse=True):  # a long one may hold a shorter
                self._sequence_with(item, case, continuation, case_sequences)
            for readout, case_rows in zip(item.readouts, by_readout, strict=True):
                case_rows.append(self._rows_read(readout, item, case, case_sequences))
        rows = []
        for readout, case_rows in zip(item.readouts, by_readout, strict=True):
            sites = len(readout.sites_read(self._model.layers))
            rows.append(np.array(case_rows, np.int64)[:, None].repeat(sites, axis=1))  # a row passes every site
        return rows

    def batches(self) -> Iterator[Sequence[TokenSequence]]:
        """Yields the sequences in batches, longest first, so that a batch's first sequence gives its width."""
        batch: list[TokenSequence] = []
        for sequence in sorted(self.all, key=lambda sequence: len(sequence.tokens), reverse=True):
            if batch and not self._may_join(sequence, batch):
                yield batch
                batch = []
            batch.append(sequence)
        if batch:
            yield batch

    def _rows_read(self, readout: Readout, item: Item, case: Case, case_sequences: list[TokenSequence]) -> list[int]:
        rows: list[int] = []
        if readout.positions_read:
            sequence = self._sequence_with(item, case, (), case_sequences)
            rows += [sequence.first_row + position for position in readout.positions_read]
        for continuation in readout.continuations:
            sequence = self._sequence_with(item, case, continuation, case_sequences)
            last_item_row = sequence.first_row + len(item.tokens) - 1
            rows += range(last_item_row, last_item_row + len(continuation) + 1)
        return rows

    def _sequence_with(
        self, item: Item, case: Case, continuation: Ids, case_sequences: list[TokenSequence]
    ) -> TokenSequence:
        """Returns the first of `case_sequences` that gives this continuation's states. If none does, it adds one."""
        item_length = len(item.tokens)
        length = item_length + len(continuation)
        for sequence in case_sequences:
            has_continuation = sequence.tokens[item_length:length] == continuation
            if has_continuation and self._same_rotary(len(sequence.tokens), length):
                return sequence
        sequence = TokenSequence(item, case, item.tokens + continuation, self._row_count)
        self._row_count += length
        self.all.append(sequence)
        case_sequences.append(sequence)
        return sequence

    def _may_join(self, sequence: TokenSequence, batch: Sequence[TokenSequence]) -> bool:
        width = len(batch[0].tokens)
        return (len(batch) + 1) * width <= _PADDED_TOKENS and self._same_rotary(len(sequence.tokens), width)

    def _same_rotary(self, length: int, other_length: int) -> bool:
        """Says whether sequences of these lengths get the same rotary embedding.

        LongRoPE changes its frequencies for every token of a sequence, once that is longer than its switch.
        """
        switch = self._model.rope_switch
        return switch == 0 or (length > switch) == (other_length > switch)
