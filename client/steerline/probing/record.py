"""What a probe needs beside its directions: its thresholds, its labels, and the kind of dump that it was fitted to.

The record is JSON in the set's metadata, so a reader that knows only vector sets still opens the file.
"""

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np
import pydantic
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.sites import DEFAULT_SITE
from steerline_data.store.manifest import Manifest

if TYPE_CHECKING:
    import polars as pl

KEY = "steerline_probe"  # in a set's metadata
_HASH_DIGITS = 16
Metric = Literal["balanced accuracy", "paired accuracy", "r2"]


class _Stored(pydantic.BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """A part of the record. A score may be NaN."""


class Sides(_Stored, frozen=True):
    """A target's two labels, in lower case."""

    positive: str
    negative: str


class Source(_Stored, frozen=True):
    """How a dump's states were read. Its model is in the set's other metadata."""

    site: str  # of states; an SAE has its own
    positions: str
    pool: str | None
    bos: bool
    template_options: dict[str, pydantic.JsonValue]
    steers: list[pydantic.JsonValue]
    input_hash: str  # '' for a streamed input
    sae: str | None  # the name of the SAE whose features the dump holds
    set_hashes: list[str]  # of that SAE, and of any other sets that the request or its server had

    @classmethod
    def of(cls, manifest: Manifest) -> "Source":
        request = manifest.model_dump(mode="json")["request"]  # as a folder has it; in memory, its lists are tuples
        return cls(
            site=request.get("site", DEFAULT_SITE),
            positions=request.get("positions", "last"),
            pool=request.get("pool"),
            bos=request.get("bos", False),
            template_options=request.get("template_options") or {},
            steers=request.get("steers", []),
            input_hash=manifest.input_hash,
            sae=manifest.sae_name or None,
            set_hashes=manifest.set_hashes if manifest.sae_name else [],
        )

    def describe(self) -> str:
        return (
            f"the {self.pool} over positions {self.positions!r}"
            if self.pool
            else f"single tokens at positions {self.positions!r}"
        )


class HeldOut(_Stored, frozen=True):
    """Scores under cross-validation. One is None if it does not apply, or if there were too few examples."""

    score: float | None  # by the record's `metric`
    auroc: float | None
    balanced_accuracy: float | None


class StoredProbe(_Stored, frozen=True):
    """The probe of one layer, or of one head there. Its output is `scale * (state @ row) + bias`.

    That holds only for the row that was fitted. Metadata can outlive its rows, as when they are moved to other layers
    or a user passes it on with others, so a part counts only while the set's row at `layer` has the hash `row_hash`.
    """

    layer: pydantic.NonNegativeInt
    head: pydantic.NonNegativeInt | None
    row_hash: str
    scale: pydantic.FiniteFloat
    bias: pydantic.FiniteFloat
    norm: float
    held_out: HeldOut


class ProbeRecord(_Stored, frozen=True):
    version: Literal[1] = 1
    metric: Metric
    sides: Sides | None  # None for a target of numbers, and for prompts that came as two sides without labels
    examples: int  # the independent ones that were held out
    source: Source
    parts: list[StoredProbe]

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "ProbeRecord | None":
        if KEY not in metadata:
            return None
        try:
            return cls.model_validate_json(metadata[KEY])
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, (KEY, *first["loc"])))
            raise SteerlineError(
                f"the record of its probe is damaged, or is of a later Steerline ({field}: {first['msg']}); "
                "upgrade Steerline, or fit it again"
            ) from None

    def as_metadata(self) -> dict[str, str]:
        return {KEY: self.model_dump_json()}

    def describe(self) -> str:
        """Says what the probe predicts, and from which states."""
        if self.sides:
            target = f"{self.sides.positive!r} against {self.sides.negative!r}"
        else:
            target = "a number" if self.metric == "r2" else "the positive side"
        return f"predicts {target}, from {self.source.describe()}"

    def for_rows(self, rows: Mapping[int, NDArray[np.float32]]) -> "ProbeRecord | None":
        """Returns the record of a vector with these rows, by layer, or None if any of them is not as it was fitted.

        A row that has been set to zero only takes its own parts away.
        """
        hashes = {layer: row_hash(row) for layer, row in rows.items()}
        parts = [part for part in self.parts if hashes.get(part.layer) == part.row_hash]
        filled_layers = {layer for layer, row in rows.items() if row.any()}
        if not filled_layers or not filled_layers <= {part.layer for part in parts}:
            return None
        return self.model_copy(update={"parts": parts})


def row_hash(row: NDArray[np.floating]) -> str:
    """Returns the hash of a row [width], as a set stores it."""
    return hashlib.sha256(row.astype("<f4").tobytes()).hexdigest()[:_HASH_DIGITS]


def scores_table(record: ProbeRecord | None) -> "pl.DataFrame":
    """Returns the held-out scores, with a row for each part. Without a record there are no rows."""
    import polars as pl

    schema = pl.Schema(
        {
            "layer": pl.Int64,
            "head": pl.Int64,
            "metric": pl.String,
            "score": pl.Float64,
            "auroc": pl.Float64,
            "norm": pl.Float64,
        }
    )
    rows = []
    if record is not None:
        rows = [
            {
                "layer": part.layer,
                "head": part.head,
                "metric": record.metric,
                "score": part.held_out.score,
                "auroc": part.held_out.auroc,
                "norm": part.norm,
            }
            for part in record.parts
        ]
    table = pl.DataFrame(rows, schema)
    return table.drop("head") if table["head"].is_null().all() else table
