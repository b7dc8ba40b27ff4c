"""A probe of an SAE's features. It is no direction among states, so it is not a vector set and cannot steer."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from steerline.probing.examples import feature_matrix
from steerline.probing.matching import check_same_sae
from steerline.probing.probe import ROWS_AT_ONCE, Outputs, Place, Probe
from steerline.probing.record import ProbeRecord, Source
from steerline_data.errors import SteerlineError, error_context
from steerline_data.files import atomic_write
from steerline_data.model_records import without_model
from steerline_data.readers.vectors.safetensors_files import FEATURE_PROBE, is_safetensors
from steerline_data.readers.vectors.writable import check_writable
from steerline_data.store.results import Results

if TYPE_CHECKING:
    import polars as pl

SPACE = "an SAE's features"
_COLUMNS = ("feature", "share", "weight", "correlation", "active")  # of `features`, and the tensors of its file


class FeatureProbe(Probe):
    """What `fit` returns for a dump of features.

    `features` has a row for each feature that was active in that dump, with those that carry the probe first:

    share:        its part of how far the probe's output moves with the target. The shares add up to 1.
    weight:       what a unit of its activation adds to the output
    correlation:  of its activation with the target
    active:       the share of the states in which it was active
    """

    record: ProbeRecord

    def __init__(self, features: "pl.DataFrame", metadata: Mapping[str, str]) -> None:
        self.features = features.select(_COLUMNS).sort("share", "feature", descending=[True, False])
        self.metadata = dict(metadata)
        by_number = features.sort("feature")
        self._numbers = by_number["feature"].to_numpy()  # [features], ascending
        self._weights = by_number["weight"].to_numpy()  # [features]
        record = ProbeRecord.from_metadata(metadata)
        if record is not None:
            record = record.for_rows({part.layer: self._weights for part in record.parts})
        if record is None:
            raise SteerlineError("its weights are not those that were fitted; fit it again")
        self.record = record

    def __repr__(self) -> str:
        return f"FeatureProbe({len(self.features)} features of the SAE {self.record.source.sae!r})"

    def for_any_model(self) -> "FeatureProbe":
        """Returns the same probe without the record of its model. A dump must still be of its SAE."""
        return FeatureProbe(self.features, without_model(self.metadata))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .safetensors file, which `Fitted.load` reads and `Vectors.load` refuses."""
        path = Path(path)
        check_writable(path, SPACE)
        tensors = {column.name: column.to_numpy() for column in self.features}
        with atomic_write(path) as partial:
            partial.write_bytes(safetensors.numpy.save(tensors, self.metadata | {FEATURE_PROBE: "1"}))

    def _check_reads(self, results: Results) -> None:
        check_same_sae(self.record.source, Source.of(results.manifest))

    def _outputs(self, results: Results) -> Outputs:
        [part] = self.record.parts
        weights = part.scale * self._weights.astype(np.float64)
        products = [feature_matrix(batch, self._numbers) @ weights for batch in results.batches(ROWS_AT_ONCE)]
        values = np.concatenate(products) + part.bias  # [examples]
        return Outputs([Place(part.layer, None, part.held_out)], values[:, None])


def read_feature_probe(path: Path) -> FeatureProbe | None:
    """Returns the probe of features that the file holds, or None if it is another kind of file."""
    import polars as pl

    try:
        if not is_safetensors(path):
            return None
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except (OSError, safetensors.SafetensorError):  # which the reader of vector sets puts into words
        return None
    if metadata.pop(FEATURE_PROBE, None) is None:
        return None
    with error_context(str(path)):
        tensors = safetensors.numpy.load_file(path)
        shapes = {tensor.shape for tensor in tensors.values()}
        if tensors.keys() != set(_COLUMNS) or shapes != {(tensors["feature"].size,)}:
            raise SteerlineError(f"a probe of features has the tensors {', '.join(_COLUMNS)}, each of one length")
        return FeatureProbe(pl.DataFrame(tensors), metadata)
