"""What attribution asks of a path: to run some texts with hooks, and to give the gradient at those hooks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from steerline_server.engines.base import Pause
from steerline_server.engines.torch.attribution.texts import Callbacks, CallbacksByLayer, Hookable, Text
from steerline_server.engines.torch.gradients.footprint import Footprint
from steerline_server.engines.torch.gradients.rows import TextRows
from steerline_server.engines.torch.readouts.head import Head

BlockGradients = dict[Hookable, torch.Tensor]  # each [rows, width]


class Probes:
    """Zeros that are added to some states. The gradient by such a one is that by the states, whatever follows them."""

    def __init__(self, widths_by_layer: Mapping[int, Mapping[Hookable, int]], rows: TextRows) -> None:
        self.layers = sorted(widths_by_layer)
        zero = torch.zeros((), device=rows.device)
        self.zeros: dict[int, dict[Hookable, torch.Tensor]] = {}
        for layer, widths in widths_by_layer.items():
            by_place = {where: zero.expand(rows.count, width) for where, width in widths.items()}
            self.zeros[layer] = {where: zeros.detach().requires_grad_() for where, zeros in by_place.items()}

    def after(self, callbacks: Callbacks, layer: int) -> Callbacks:
        """Returns a block's callbacks, each followed by adding its place's probe."""

        def probing(where: Hookable, probe: torch.Tensor) -> Callable[[torch.Tensor], None]:
            def call(states: torch.Tensor) -> None:
                if where in callbacks:
                    callbacks[where](states)
                states.add_(probe)

            return call

        probed = {where: probing(where, probe) for where, probe in self.zeros.get(layer, {}).items()}
        return {**callbacks, **probed}


class Differentiated(NamedTuple):
    final: torch.Tensor  # [rows, hidden]: the last block's output
    # Takes the gradient by `final`. Yields each probed layer with its gradients, from the last to the first.
    backward: Callable[[torch.Tensor], Iterator[tuple[int, BlockGradients]]]


class TextRun(Protocol):
    """Some texts, which may go through the model many times. Call its methods with autograd off."""

    rows: TextRows  # which has at least each text's varying tokens
    # The first block's input before any steer, [rows, hidden]. It is there once `forward` has run.
    embeddings: torch.Tensor
    work: float  # so far, in passes of one token through all layers, forwards or backwards

    def forward(self, callbacks: CallbacksByLayer) -> torch.Tensor:
        """Returns the last block's output, [rows, hidden]."""
        ...

    def differentiate(
        self, callbacks: CallbacksByLayer, probes: Probes, embeddings: torch.Tensor | None = None
    ) -> Differentiated:
        """Runs the texts, from other `embeddings` if any are given. A callback may be called again on the way back."""
        ...


class PairRuns(NamedTuple):
    prompts: TextRun
    sources: TextRun


class RunMaker(Protocol):
    head: Head

    def footprint(self, texts: Sequence[Text]) -> Footprint:
        """Estimates the memory of one run with gradients."""
        ...

    def row_count(self, texts: Sequence[Text]) -> int: ...

    def runs(self, prompts: Sequence[Text], sources: Sequence[Text], keeps_graphs: bool, pause: Pause) -> PairRuns:
        """Without `keeps_graphs`, each block runs again on the way back."""
        ...
