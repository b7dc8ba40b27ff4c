"""A sparse autoencoder, in the one form that every supported kind reduces to."""

import copy
import hashlib
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import safetensors.numpy
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.saes.formats import read_sae
from steerline_data.sae_settings import SaeSettings

KEY = "steerline_sae"  # in the metadata of its safetensors, which only ever travel to a server


class Sae:
    """With `p = (x - b_in) @ w_enc + b_enc`, a feature's activation is `p` where that is over 0 and its threshold.

    It reconstructs `x` as `activations @ w_dec + b_dec`. Without a `b_dec`, that is `b_in`.
    """

    mean_state: NDArray[np.float32] | None = None  # of the model that it runs on, once a server has measured that

    def __init__(self, weights: Mapping[str, NDArray[Any]], settings: SaeSettings, name: str | None = None) -> None:
        if "b_in" in weights:
            weights = {"b_dec": weights["b_in"], **weights}
        shapes = {key: array.shape for key, array in weights.items()}
        self.width, self.features = (*shapes.get("w_enc", ()), 0, 0)[:2]
        d, f = self.width, self.features
        fitting = {"w_enc": (d, f), "w_dec": (f, d), "b_in": (d,), "b_dec": (d,), "b_enc": (f,), "threshold": (f,)}
        if not d * f or shapes != fitting:
            raise SteerlineError(f"its tensors' shapes do not fit together: {shapes}")
        self.weights = {key: np.ascontiguousarray(weights[key], np.float32) for key in sorted(weights)}
        if not all(np.isfinite(array).all() for array in self.weights.values()):
            raise SteerlineError("its weights hold NaN or infinity")
        if settings.k and (settings.k > f or (settings.groupmax and f % settings.k)):
            raise SteerlineError(f"its k of {settings.k} does not fit its {f} features")
        self.settings, self.site, self.layer = settings, settings.site, settings.layer
        self.name = name or f"sae-{self.content[:8]}"

    def __repr__(self) -> str:
        return f"Sae({self.name!r}: {self.features} features of {self.site} at layer {self.layer}, width {self.width})"

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        site: str | None = None,
        layer: int | None = None,
        center: bool | None = None,
        bos: bool | None = None,
    ) -> "Sae":
        """Reads the files of SAELens, sparsify or Gemma Scope.

        `site`, `layer` and `center` supply what those lack. `bos` overrides whether its texts get a start token.
        """
        try:
            with error_context(str(path)):
                return cls(*read_sae(Path(path).absolute(), site, layer, center, bos), name)
        except OSError as error:
            raise SteerlineError(f"cannot read {error.filename or path}: {error.strerror}") from None

    def on_model(self, mean_state: NDArray[np.float32], center: bool) -> "Sae":
        """A copy that shares its weights and its `hash`, with what a server has found out by running its model."""
        settled = copy.copy(self)
        settled.content = self.content  # fixes the cached hash before the settings change
        settled.mean_state = mean_state
        settled.settings = self.settings.model_copy(update={"center": center})
        return settled

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())

    @cached_property
    def content(self) -> str:
        """SHA-256 over its weights and the settings that it came with."""
        digest = hashlib.sha256(f"{self.settings.model_dump_json()} {self.width}".encode())
        for array in self.weights.values():
            digest.update(array.data)
        return digest.hexdigest()

    @property
    def hash(self) -> str:
        """Names it on a server."""
        return hashlib.sha256(f"{self.content} {self.name}".encode()).hexdigest()

    def _to_bytes(self) -> bytes:
        return safetensors.numpy.save(self.weights, {KEY: self.settings.model_dump_json(), "name": self.name})

    @classmethod
    def _from_stored(cls, weights: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]) -> "Sae":
        try:
            return cls(weights, SaeSettings.model_validate_json(metadata[KEY]), metadata.get("name"))
        except pydantic.ValidationError as error:
            raise SteerlineError(f"the SAE's settings are not understood ({error})") from None
