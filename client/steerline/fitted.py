"""Directions that were fitted to states."""

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from steerline.chance import chance_warning
from steerline_data.errors import ChanceWarning, SteerlineError
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure


class Fitted(Vectors):
    """A vector set, with its held-out `scores`: a row for each layer, or for each head of each.

    `doubt` says so where those scores cannot be told from chance, and is '' otherwise.
    """

    def __init__(
        self,
        vectors: Mapping[str, Mapping[int, ArrayLike]],
        metadata: Mapping[str, str],
        site: str,
        scores: "pl.DataFrame",
        examples: int,
    ) -> None:
        super().__init__(vectors, metadata, site=site)
        self.scores = scores
        self.doubt = chance_warning(scores, examples)

    def warn_of_chance(self) -> None:
        if self.doubt:
            warnings.warn(self.doubt, ChanceWarning, stacklevel=1)

    def summary(self) -> "pl.DataFrame":
        return self.scores

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        from steerline_data.summaries.plot import plot_summary
        from steerline_data.summaries.summary import summarise

        return plot_summary(summarise(self.scores), path)

    def best_heads(self, count: int) -> dict[int, list[int]]:
        """Returns the heads with the highest scores, by layer, as a steer's `layers` and `heads` take them."""
        if "head" not in self.scores.columns:
            raise SteerlineError("best_heads needs a fit to a dump of the site 'heads'")
        ranked = self.scores.sort("score", "auroc", descending=True, nulls_last=True, maintain_order=True)
        best = ranked.head(count).sort("layer", "head")
        return dict(best.group_by("layer", maintain_order=True).agg("head").rows())
