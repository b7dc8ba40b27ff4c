"""The readout of what each part of the model adds directly to the first choice's logit, less the others' mean."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steerline_data.sites import Site
from steerline_server.engines.readouts.base import Readout, Result, last_output


@dataclass(frozen=True)
class LogitAttribution(Readout):
    """Gives `DirectEffects`. Its item has one case."""

    position: int  # the prompt's last
    choices: tuple[int, ...]  # a token for each
    # Of the states that are held until the pass ends, since only then is the final norm's scale known. They bound how
    # many such items a batch may have, as results do.
    held_bytes: int

    def sites_read(self, layers: int) -> Sequence[Site]:
        in_blocks = [Site(layer, component) for layer in range(layers) for component in ("heads", "mlp_out")]
        return (Site(0, "resid_pre"), *in_blocks, last_output(layers))

    @property
    def positions_read(self) -> Sequence[int]:
        return (self.position,)

    @property
    def case_bytes(self) -> int:
        return self.held_bytes


@dataclass(frozen=True, slots=True)
class DirectEffects(Result):
    """The fields sum to the difference of logits, before any soft cap."""

    embedding: float
    heads: NDArray[np.float32]  # [layers, heads]
    mlps: NDArray[np.float32]  # [layers]
    biases: float  # of attention's outputs, the final norm and the head
    rest: float  # what steers have added to the stream, and rounding

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.rest))  # which is the whole less every other field

    @property
    def message_bytes(self) -> int:
        return self.heads.nbytes + self.mlps.nbytes
