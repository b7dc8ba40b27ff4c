"""Directions that were fitted to states."""

import os
from collections.abc import Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from steerline.probing import states
from steerline.probing.features import FeatureProbe, read_feature_probe
from steerline.probing.probe import Outputs, Place, Probe
from steerline.probing.record import KEY, ProbeRecord
from steerline.probing.states import PlacedProbe
from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import LayerSpec
from steerline_data.store.results import Results
from steerline_data.vectors import Vectors


class Fitted(Vectors, Probe):
    """A vector set that is also a probe: it has held-out `scores`, and can `predict` and `evaluate` on other states.

    Its thresholds and scores are in its metadata. Without them, or with rows other than the fitted ones, `record` is
    None and `scores` is empty, and `evaluate` gives only the AUROC.
    """

    def __init__(
        self,
        vectors: Mapping[str, ArrayLike | Mapping[int, ArrayLike]],
        metadata: Mapping[str, str] | None = None,
        *,
        site: str | None = None,
    ) -> None:
        super().__init__(vectors, metadata, site=site)
        stored = ProbeRecord.from_metadata(self.metadata)
        self.record = None
        if stored is not None and len(self) == 1:
            [rows] = self.values()
            self.record = stored.for_rows(dict(enumerate(rows)))
        self.metadata.pop(KEY, None)
        if self.record is not None:
            self.metadata |= self.record.as_metadata()

    @classmethod
    def load(  # type: ignore[override]
        cls, path: str | os.PathLike[str], *, layers: LayerSpec | None = None, name: str | None = None
    ) -> "Fitted | FeatureProbe":
        """Returns what `fit` or `extract` returned, from its file. It also reads whatever `Vectors.load` does."""
        if of_features := read_feature_probe(Path(path)):
            if layers is not None or name is not None:
                raise SteerlineError(f"{path} is one probe of an SAE's features, with no layers or names to choose")
            return of_features
        vectors = Vectors.load(path, layers=layers, name=name)
        with error_context(str(path)):
            return _as_fitted(vectors)

    def renamed(self, name: str) -> "Fitted":
        return _as_fitted(super().renamed(name))

    def only_layers(self, layers: LayerSpec) -> "Fitted":
        return _as_fitted(super().only_layers(layers))

    def for_any_model(self) -> "Fitted":
        return _as_fitted(super().for_any_model())

    def best_heads(self, count: int) -> dict[int, list[int]]:
        """Returns the heads with the highest scores, by layer, as a steer's `layers` and `heads` take them."""
        if "head" not in self.scores.columns:
            raise SteerlineError("best_heads needs a fit to a dump of the site 'heads', 'q', 'k' or 'v'")
        ranked = self.scores.sort("score", "auroc", descending=True, nulls_last=True, maintain_order=True)
        best = ranked.head(count).sort("layer", "head")
        return dict(best.group_by("layer", maintain_order=True).agg("head").rows())

    def _repr_html_(self) -> str:
        from steerline.vector_overviews import FittedOverview
        from steerline_data.overviews.notebook import displayed
        from steerline_data.overviews.overview import NOTEBOOK_ROWS

        return displayed(self, lambda: FittedOverview(self, NOTEBOOK_ROWS), with_picture=self.record is not None)

    def _check_reads(self, results: Results) -> None:
        if len(self) > 1:
            raise SteerlineError(f"the set has several vectors; choose one with --name: {', '.join(self)}")
        [name] = self
        if not self.layers(name):
            raise SteerlineError(f"vector {name!r} is zero at every layer")
        depth = results.manifest.model_layers
        if depth and len(self[name]) > depth:
            raise SteerlineError(
                f"vector {name!r} has {len(self[name])} rows, and the dump's model has {depth} layers; if row 0 is "
                "the embeddings', run `steerline vectors convert FROM TO --drop-embeddings`"
            )
        states.check_same_site(self.record.source.site if self.record else self.site, self.hidden, results)

    def _outputs(self, results: Results) -> Outputs:
        return states.outputs_on_states(states.readable(self._placed_probes(), results.manifest), results)

    def _placed_probes(self) -> list[PlacedProbe]:
        """Returns a probe for each layer that has a row, or for each head there. Without a record, it only projects."""
        [(name, rows)] = self.items()
        layers = self.layers(name)
        if self.record is None:
            return [PlacedProbe(Place(layer, None, None), rows[layer], scale=1.0, bias=0.0) for layer in layers]
        return [
            PlacedProbe(Place(part.layer, part.head, part.held_out), rows[part.layer], part.scale, part.bias)
            for part in self.record.parts
            if part.layer in layers
        ]


def _as_fitted(vectors: Vectors) -> Fitted:
    return Fitted(vectors, vectors.metadata, site=vectors.site)
