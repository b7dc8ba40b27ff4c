"""The plain path's side of `ForwardPass`: which positions of which sequences the readers have asked for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.planner.indices import Places, Positions, Rows
from steerline_server.engines.readouts.base import last_output
from steerline_server.engines.torch.attention.weights import TakeWeights
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.plain.attention_reads import WantedWeights
from steerline_server.engines.torch.plain.head import PlainHead
from steerline_server.engines.torch.plain.sequences import TokenSequence
from steerline_server.engines.torch.readouts.head import Head
from steerline_server.engines.torch.readouts.reader import TakeStates


class SequenceRead(NamedTuple):
    site: Site
    positions: Positions
    take: TakeStates


class _RowsOfSequence(NamedTuple):
    """The part of a read's rows that lies in one sequence."""

    sequence: TokenSequence
    places: Places  # among the rows that were asked for
    positions: Positions  # in the sequence


class _FinalStates:
    """The reads refer to this, and not to the pass, which refers to them: a cycle would keep the batch's tensors."""

    def __init__(self) -> None:
        self.count = 0
        self.tensor = torch.empty(0)  # [count, hidden], once it is allocated

    def put(self, places: Places, states: torch.Tensor) -> None:
        self.tensor[upload(places, self.tensor.device)] = states.float()


class PlainPass:
    """Once the readers have asked, call `allocate_final_states`, and then run each sequence with its reads."""

    items_run_together = False

    def __init__(self, sequences: Sequence[TokenSequence], model: ModelInfo, head: PlainHead) -> None:
        self.model = model
        self.head: Head = head
        self.block_forms = head.outputs_for_one_token
        self.reads: dict[TokenSequence, list[SequenceRead]] = defaultdict(list)
        self.attention_reads: dict[TokenSequence, list[WantedWeights]] = defaultdict(list)
        self.sequences = sequences
        self._first_rows = np.array([sequence.first_row for sequence in sequences], np.int64)
        self._final = _FinalStates()

    def read(self, site: Site, rows: Rows, take: TakeStates) -> None:
        parts = list(self._by_sequence(rows))
        gathering = _Gathering(len(parts), take)
        for part in parts:
            self.reads[part.sequence].append(SequenceRead(site, part.positions, partial(gathering.put, part.places)))

    def read_attention(self, layer: int, rows: Rows, heads: torch.Tensor | None, take: TakeWeights) -> None:
        [part] = self._by_sequence(rows)
        self.attention_reads[part.sequence].append(WantedWeights(layer, part.positions, heads, take))

    def keep_final(self, rows: Rows) -> Places:
        distinct, entry = np.unique(rows, return_inverse=True)
        first_place = self._final.count
        self._final.count += len(distinct)
        for part in self._by_sequence(distinct):
            take = partial(self._final.put, first_place + part.places)
            self.reads[part.sequence].append(SequenceRead(last_output(self.model.layers), part.positions, take))
        return first_place + entry.reshape(rows.shape)

    def allocate_final_states(self) -> torch.Tensor:
        """Returns the tensor [places, hidden] that the reads of `keep_final` will fill."""
        self._final.tensor = torch.empty(self._final.count, self.model.hidden, device=self.head.device)
        return self._final.tensor

    def _by_sequence(self, rows: Rows) -> Iterator[_RowsOfSequence]:
        sequence_numbers = self._first_rows.searchsorted(rows, "right") - 1
        for number in np.unique(sequence_numbers).tolist():
            sequence = self.sequences[number]
            places = np.flatnonzero(sequence_numbers == number)
            yield _RowsOfSequence(sequence, places, rows[places] - sequence.first_row)


class _Gathering:
    """Holds the states of one read until each sequence that has some of them has run."""

    def __init__(self, sequence_count: int, take: TakeStates) -> None:
        self._sequence_count = sequence_count
        self._take = take
        self._places: list[Places] = []
        self._states: list[torch.Tensor] = []

    def put(self, places: Places, states: torch.Tensor) -> None:
        if self._sequence_count == 1:
            self._take(states)
            return
        self._places.append(places)
        self._states.append(states)
        if len(self._states) == self._sequence_count:
            order = upload(np.argsort(np.concatenate(self._places)), states.device)
            self._take(torch.cat(self._states)[order])
            self._states.clear()
