"""The overview of a vector set: each vector's layers and norms."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from steerline_data.layers import format_layers
from steerline_data.overviews.overview import Listing, Overview, PicturePath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from steerline_data.vectors import Vectors

_MOST_DRAWN_VECTORS = 16
_NORMS = pl.Schema({"vector": pl.String(), "layer": pl.Int64(), "norm": pl.Float64()})


class VectorsOverview(Overview):
    picture_caption = "Each vector's norm by layer"

    def __init__(
        self,
        vectors: "Vectors",
        most_rows: int | None,
        explanations: Sequence[str] = (),
        listings: Sequence[Listing] = (),
        cautions: Sequence[str] = (),
    ) -> None:
        """The last three are what a set that was fitted or trained has to add."""
        self._vectors = vectors
        title = f"{len(vectors):,} vector{'s' if len(vectors) > 1 else ''} of width {vectors.hidden:,}"
        if "model" in vectors.metadata:
            title += f", made on {vectors.metadata['model']}"
        site = f"The site is {vectors.site or 'not recorded'}."
        rows = []
        for name in vectors:
            norms = _norms(vectors, name)["norm"]
            layers = format_layers(vectors.layers(name))
            rows.append({"vector": name, "layers": layers, "least_norm": norms.min(), "greatest_norm": norms.max()})
        listing = Listing("Vectors", pl.DataFrame(rows, infer_schema_length=None))
        super().__init__(title, [site, *explanations], [listing, *listings], most_rows, cautions)

    def plot(self, path: PicturePath = None) -> "Figure":
        from steerline_data.summaries.charts import lines
        from steerline_data.summaries.plot import plot_panel

        drawn = list(self._vectors)[:_MOST_DRAWN_VECTORS]
        measure = "norm" if len(drawn) == len(self._vectors) else f"norm, of the first {len(drawn)} vectors"
        norms = pl.concat(_norms(self._vectors, name) for name in drawn)
        return plot_panel(lines(norms, "layer", "norm", measure, series=["vector"]), path)


def _norms(vectors: "Vectors", name: str) -> pl.DataFrame:
    """Returns a row for each layer at which the vector has one."""
    layers = vectors.layers(name)
    norms = np.linalg.norm(vectors[name][layers].astype(float), axis=1)  # [layers, hidden] -> [layers]
    return pl.DataFrame({"vector": [name] * len(layers), "layer": layers, "norm": norms}, _NORMS)
