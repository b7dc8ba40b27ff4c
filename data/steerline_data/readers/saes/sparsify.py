"""sparsify's folders, each of which is named after the module that it reads."""

from pathlib import Path
from typing import Literal

import pydantic

from steerline_data.readers.saes.files import (
    StoredSae,
    common_form,
    read_config,
    read_weights,
    require_tensors,
    supported_config,
)
from steerline_data.readers.saes.hook_names import settings_of_hook


class _SparsifyConfig(pydantic.BaseModel, defer_build=True):
    activation: Literal["topk", "groupmax"] | None = None
    transcode: Literal[False] | None = None
    skip_connection: Literal[False] | None = None
    signed: Literal[False] | None = None
    k: object = None  # SaeSettings checks it


class _TrainingConfig(pydantic.BaseModel, defer_build=True):
    """The config of a whole run, one folder up. Older releases of sparsify mark a transcoder only there."""

    transcode: Literal[False] | None = None


def read_sparsify(path: Path) -> StoredSae:
    config = supported_config(read_config(path.with_name("cfg.json")), _SparsifyConfig)
    training_config = path.parent.with_name("config.json")
    if training_config.is_file():
        supported_config(read_config(training_config), _TrainingConfig)

    weights = read_weights(path)
    if "encoder.weight" in weights and "encoder.bias" in weights:
        weights["w_enc"] = weights.pop("encoder.weight").T  # a torch Linear keeps [features, width]
        weights["b_enc"] = weights.pop("encoder.bias")
    require_tensors(weights, ["w_enc", "b_enc", "w_dec", "b_dec"])

    stated = settings_of_hook(path.parent.name)
    stated["k"] = config.k or 0  # a missing k is refused as 0, where None would mean that all features may be active
    stated["groupmax"] = config.activation == "groupmax"
    return StoredSae(common_form(weights, subtracts_b_dec=True), stated)
