"""Which reader computes each type of readout, and the readers of one batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from steerline_server.engines.items import Item
from steerline_server.engines.planner.indices import Rows
from steerline_server.engines.readouts.attention import AttentionRows
from steerline_server.engines.readouts.base import Readout, Result
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.direction_lens import DirectionLens
from steerline_server.engines.readouts.own_tokens import OwnTokens
from steerline_server.engines.readouts.states import States
from steerline_server.engines.torch.readouts.attention import AttentionReader
from steerline_server.engines.torch.readouts.choices import ChoicesReader
from steerline_server.engines.torch.readouts.direction_lens import DirectionLensReader
from steerline_server.engines.torch.readouts.own_tokens import OwnTokensReader
from steerline_server.engines.torch.readouts.reader import ForwardPass, Reader, Wanted
from steerline_server.engines.torch.readouts.states import StatesReader

# Makes the reader of a batch's readouts of one type. That is usually the reader's class.
ReaderTypes = dict[type[Readout], Callable[[Any, ForwardPass], Reader[Readout]]]

# These serve both paths. Each path samples a generation's next token in a way of its own.
READERS: ReaderTypes = {
    AttentionRows: AttentionReader,
    Choices: ChoicesReader,
    DirectionLens: DirectionLensReader,
    OwnTokens: OwnTokensReader,
    States: StatesReader,
}


class BatchReaders:
    def __init__(
        self, items: Sequence[Item], rows: Sequence[Sequence[Rows]], forward: ForwardPass, reader_types: ReaderTypes
    ) -> None:
        """`rows` has, for each item and each of its readouts, the rows that it reads."""
        self._items = items
        wanted: dict[type[Readout], list[Wanted[Readout]]] = defaultdict(list)
        for item, item_rows in zip(items, rows, strict=True):
            for readout, readout_rows in zip(item.readouts, item_rows, strict=True):
                wanted[type(readout)].append(Wanted(item, readout, readout_rows))
        self._readers = {kind: reader_types[kind](of_kind, forward) for kind, of_kind in wanted.items()}

    def results(self, final_states: torch.Tensor) -> list[tuple[Result, ...]]:
        """Returns each item's results, in the order of its readouts."""
        remaining = {kind: iter(reader.results(final_states)) for kind, reader in self._readers.items()}
        return [tuple(next(remaining[type(readout)]) for readout in item.readouts) for item in self._items]
