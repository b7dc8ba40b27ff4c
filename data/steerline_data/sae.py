"""A sparse autoencoder, in the one form that every supported kind reduces to."""

import copy
import hashlib
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import pydantic
import safetensors.numpy
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.saes.formats import read_sae
from steerline_data.sae_settings import SaeSettings
from steerline_data.sites import Site

KEY = "steerline_sae"  # in the metadata of its safetensors, which only ever travel to a server


class Sae:
    """With `p = (x - b_in) @ w_enc + b_enc`, a feature's activation is `p` where that is over 0 and its threshold.

    It reconstructs `x` as `activations @ w_dec + b_dec`. Without a `b_dec`, that is `b_in`.

    `w_enc` is [width, features] and `w_dec` is [features, width]. `b_in` and `b_dec` are [width], and `b_enc` and
    `threshold` are [features].
    """

    mean_state: NDArray[np.float32] | None = None  # [width]: its model's, once a server has measured that

    def __init__(
        self, weights: Mapping[str, NDArray[np.floating]], settings: SaeSettings, name: str | None = None
    ) -> None:
        if "b_in" in weights:
            weights = {"b_dec": weights["b_in"], **weights}
        self.width, self.features = _width_and_features(weights)
        self.weights = {key: np.ascontiguousarray(weights[key], np.float32) for key in sorted(weights)}
        if not all(np.isfinite(array).all() for array in self.weights.values()):
            raise SteerlineError("its weights hold NaN or infinity")
        _check_k(settings, self.features)
        self.settings = settings
        self.site = settings.site
        self.layer = settings.layer
        self.name = name or f"sae-{self.content[:8]}"

    @property
    def layer_site(self) -> Site:
        """Returns where it reads: its `site` in its `layer`."""
        return Site(self.layer, self.site)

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
                weights, settings = read_sae(Path(path).absolute(), site=site, layer=layer, center=center, bos=bos)
                return cls(weights, settings, name)
        except OSError as error:
            raise SteerlineError(f"cannot read {error.filename or path}: {error.strerror}") from None

    def on_model(self, mean_state: NDArray[np.float32], center: bool) -> "Sae":
        """Returns a copy that shares its weights and its `hash`, with what a server has measured on its model."""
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
        """Returns the SHA-256 of its weights and of the settings that it came with."""
        digest = hashlib.sha256(f"{self.settings.model_dump_json()} {self.width}".encode())
        for array in self.weights.values():
            digest.update(array.data)
        return digest.hexdigest()

    @property
    def hash(self) -> str:
        """Returns the key under which a server holds it."""
        return self.hash_if_named(self.name)

    def hash_if_named(self, name: str) -> str:
        """Returns the `hash` that it would have under another name, such as the one that a dump records."""
        return hashlib.sha256(f"{self.content} {name}".encode()).hexdigest()

    def _to_bytes(self) -> bytes:
        return safetensors.numpy.save(self.weights, {KEY: self.settings.model_dump_json(), "name": self.name})

    @classmethod
    def _from_stored(cls, weights: Mapping[str, NDArray[np.floating]], metadata: Mapping[str, str]) -> "Sae":
        try:
            settings = SaeSettings.model_validate_json(metadata[KEY])
        except pydantic.ValidationError as error:
            raise SteerlineError(f"the SAE's settings are not understood ({error})") from None
        return cls(weights, settings, metadata.get("name"))


def name_of(sae: Sae | str | None) -> str | None:
    """Returns the name in a field that holds an SAE or only names one."""
    return sae.name if isinstance(sae, Sae) else sae


def feature_name(sae: str, feature: int) -> str:
    """Returns what a feature is called where a vector's name would stand."""
    return f"{sae}/{feature}"


def check_feature(sae: str, feature: int, count: int) -> None:
    """Refuses a feature that an SAE with `count` of them lacks."""
    if feature >= count:
        raise SteerlineError(f"feature {feature} is out of range; those of {sae!r} are 0-{count - 1}")


def _width_and_features(weights: Mapping[str, NDArray[np.floating]]) -> tuple[int, int]:
    """Returns the shape of the encoder, having checked that these are the six tensors and that they agree with it."""
    shapes = {key: array.shape for key, array in weights.items()}
    misfit = SteerlineError(f"its tensors' shapes do not fit together: {shapes}")
    if len(shapes.get("w_enc", ())) != 2:
        raise misfit
    width, features = shapes["w_enc"]
    expected = {
        "w_enc": (width, features),
        "w_dec": (features, width),
        "b_in": (width,),
        "b_dec": (width,),
        "b_enc": (features,),
        "threshold": (features,),
    }
    if width == 0 or features == 0 or shapes != expected:
        raise misfit
    return width, features


def _check_k(settings: SaeSettings, features: int) -> None:
    if settings.k is None:
        return
    has_unequal_groups = settings.groupmax and features % settings.k != 0
    if settings.k > features or has_unequal_groups:
        raise SteerlineError(f"its k of {settings.k} does not fit its {features} features")
