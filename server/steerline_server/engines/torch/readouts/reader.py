"""The interface between a path, which runs the model, and the code that computes one type of readout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch

from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.items import Item
from steerline_server.engines.planner.indices import Places, Rows
from steerline_server.engines.readouts.base import Readout, Result
from steerline_server.engines.torch.attention.weights import TakeWeights
from steerline_server.engines.torch.readouts.head import Head

SomeReadout = TypeVar("SomeReadout", bound=Readout, covariant=True)
TakeStates = Callable[[torch.Tensor], None]


class ForwardPass(Protocol):
    """A batch that is about to go through the model, on either path. A row is one token under one case."""

    model: ModelInfo
    head: Head
    # Whether all items pass a site at the same time. If not, a read for several would hold states until the last came.
    items_run_together: bool

    def read(self, site: Site, rows: Rows, take: TakeStates) -> None:
        """Arranges that `take` gets a copy of these rows' states [rows, the site's width], after the site's edits."""
        ...

    def read_attention(self, layer: int, rows: Rows, heads: torch.Tensor | None, take: TakeWeights) -> None:
        """Arranges that `take` gets the weights with which these rows attend to each token up to the last of them.

        The rows are tokens of one sequence, in order. `heads` is the query heads, on the device, or None for all.
        """
        ...

    def keep_final(self, rows: Rows) -> Places:
        """Arranges that the last block's output for these rows is among the final states, and returns their places."""
        ...


@dataclass(frozen=True, slots=True)
class Wanted(Generic[SomeReadout]):
    """One item's readout, with the rows that hold what it reads."""

    item: Item
    readout: SomeReadout
    rows: Rows  # [cases, its sites, its tokens], in the order that `Readout` describes


class Reader(ABC, Generic[SomeReadout]):
    """Computes all of a batch's readouts of one type. It is made before the pass, and then asks for its states."""

    @abstractmethod
    def __init__(self, wanted: Sequence[Wanted[SomeReadout]], forward: ForwardPass) -> None: ...

    @abstractmethod
    def results(self, final_states: torch.Tensor) -> Sequence[Result]:
        """Returns a result for each readout, after the pass. `final_states` is [places, hidden]."""
