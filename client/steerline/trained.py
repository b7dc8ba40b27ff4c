"""A vector that was found by gradient descent."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from steerline.records import Info
from steerline_data.sites import DEFAULT_SITE
from steerline_data.specs import Spec
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    import polars as pl


def origin_of(info: Info, spec: Spec) -> dict[str, str]:
    """Returns the metadata that says on which model a vector was found, and how its prompts became tokens."""
    metadata = {
        "model": info.model,
        "revision": info.revision,
        "dtype": info.dtype,
        "architecture": info.architecture,
        "model_layers": str(info.layers),
    }
    if spec.bos:
        metadata["bos"] = "true"
    if spec.template_options:
        metadata["template_options"] = json.dumps(spec.template_options, ensure_ascii=False)
    return metadata


class Trained(Vectors):
    """A set of one vector, with the record of its training.

    steer:      the steer under which it acts as it was trained
    history:    a row for each `step` from 0, with its `loss` and, where that was measured, its `held_out_loss`
    kept_step:  the step that the vector is from, which had the lowest held-out loss
    held_out:   the numbers of the examples that were held out
    """

    def __init__(
        self,
        name: str,
        rows: Mapping[int, ArrayLike],
        metadata: Mapping[str, str],
        positions: str,
        history: "pl.DataFrame",
        kept_step: int,
        held_out: Sequence[int],
    ) -> None:
        super().__init__({name: rows}, metadata, site=DEFAULT_SITE)
        self.steer = Steer(name, self.layers(name), alpha=1, positions=positions)
        self.history = history
        self.kept_step = kept_step
        self.held_out = list(held_out)

    def summary(self) -> "pl.DataFrame":
        return self.history

    def _repr_html_(self) -> str:
        from steerline.vector_overviews import TrainedOverview
        from steerline_data.overviews.notebook import displayed
        from steerline_data.overviews.overview import NOTEBOOK_ROWS

        return displayed(self, lambda: TrainedOverview(self, NOTEBOOK_ROWS))
