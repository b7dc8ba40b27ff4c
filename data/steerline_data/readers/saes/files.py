"""What the readers of SAEs share: reading a config and weights, and checking that we implement all that they hold."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pydantic
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.text import read_text
from steerline_data.readers.vectors.arrays import as_float32
from steerline_data.readers.vectors.numpy_files import read_npz
from steerline_data.readers.vectors.safetensors_files import parse_safetensors

SaeWeights = dict[str, NDArray[np.floating]]
StatedSettings = dict[str, object]  # those fields of SaeSettings that the files or their path give, not yet validated
Config = TypeVar("Config", bound=pydantic.BaseModel)


class StoredSae(NamedTuple):
    """What another tool's files say, in the terms of `Sae`."""

    weights: SaeWeights
    stated: StatedSettings


def read_config(path: Path) -> dict[str, object]:
    try:
        config = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SteerlineError(f"{path.name} is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise SteerlineError(f"{path.name} must hold an object")
    return config


def supported_config(config: Mapping[str, object], schema: type[Config]) -> Config:
    """Returns the config as a `schema`, whose fields allow only the values that Steerline implements."""
    try:
        return schema.model_validate(config)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise unimplemented(str(fault["loc"][0]), fault["input"]) from None


def unimplemented(setting: str, value: object) -> SteerlineError:
    return SteerlineError(f"Steerline does not implement its setting {setting}={value!r:.60}")


def read_weights(path: Path) -> SaeWeights:
    """Returns the file's tensors as float32, by their names in lower case."""
    tensors: object
    if path.suffix == ".npz":
        tensors = read_npz(path)
    else:
        tensors, _ = parse_safetensors(path.read_bytes())
    if not isinstance(tensors, dict):  # one array without a name
        return {}
    try:
        return {name.lower(): as_float32(array) for name, array in tensors.items()}
    except ValueError as error:
        raise SteerlineError(f"{path.name}: {error}") from None


def require_tensors(weights: SaeWeights, names: Collection[str]) -> None:
    """Requires exactly these tensors, in shapes that fit the decoder's. One more would be a setting that we ignore."""
    if missing := [name for name in names if name not in weights]:
        raise SteerlineError(f"it lacks the tensor {missing[0]!r}")
    if extra := [name for name in weights if name not in names]:
        raise SteerlineError(f"it has the tensor {extra[0]!r}, for a setting that Steerline does not implement")
    if weights["w_dec"].ndim != 2:
        raise _misfit(weights, "w_dec")
    features, width = weights["w_dec"].shape
    shapes = {"w_dec": (features, width), "w_enc": (width, features), "b_dec": (width,)}
    for name in names:
        if weights[name].shape != shapes.get(name, (features,)):  # every other tensor has a number for each feature
            raise _misfit(weights, name)


def common_form(weights: SaeWeights, subtracts_b_dec: bool) -> SaeWeights:
    """Returns the six tensors of `Sae`. `subtracts_b_dec` says whether the encoder's input is the state less b_dec."""
    # Multiplying by 0 keeps each sign, unlike np.zeros_like. Folders record a hash of these bytes, -0.0 included.
    b_in = weights["b_dec"] if subtracts_b_dec else weights["b_dec"] * 0
    return {
        "w_enc": weights["w_enc"],
        "b_enc": weights["b_enc"],
        "w_dec": weights["w_dec"],
        "b_dec": weights["b_dec"],
        "b_in": b_in,
        "threshold": weights.get("threshold", np.zeros_like(weights["b_enc"])),
    }


def _misfit(weights: SaeWeights, name: str) -> SteerlineError:
    return SteerlineError(f"its tensor {name!r} has the shape {list(weights[name].shape)}, which does not fit")
