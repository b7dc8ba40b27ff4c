"""SAELens's folders, from before and after its version 6."""

from pathlib import Path
from typing import Literal

import numpy as np
import pydantic

from steerline_data.errors import SteerlineError
from steerline_data.readers.saes.files import (
    SaeWeights,
    StatedSettings,
    StoredSae,
    common_form,
    read_config,
    read_weights,
    require_tensors,
    supported_config,
)
from steerline_data.readers.saes.hook_names import settings_of_hook, unknown_hook

_NESTED_SETTINGS = ("metadata", "activation_fn_kwargs", "model_from_pretrained_kwargs")
_NEWER_NAMES = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn_str": "activation_fn",
}
_TENSORS_OF_FEATURES = {  # by architecture; each is [features]
    "standard": ["b_enc"],
    "topk": ["b_enc"],
    "jumprelu": ["b_enc", "threshold"],
    "gated": ["b_gate", "r_mag", "b_mag"],
}


class _SaeLensConfig(pydantic.BaseModel, defer_build=True):
    architecture: Literal["standard", "topk", "jumprelu", "gated"] | None = None
    activation_fn: Literal["relu", "topk"] | None = None
    normalize_activations: Literal[False, "none", "constant_norm_rescale", "layer_norm"] | None = None
    reshape_activations: Literal["none", "hook_z"] | None = None
    hook_head_index: None = None
    signed: Literal[False] | None = None
    # TransformerLens may have rewritten the model's weights in these two ways, which move the heads' outputs.
    fold_value_biases: Literal[False] | None = None
    refactor_factored_attn_matrices: Literal[False] | None = None

    # These three are switches, which take any value.
    apply_b_dec_to_input: object = True
    rescale_acts_by_decoder_norm: object = False
    prepend_bos: object = None
    # These three are checked where they become settings, if they do.
    hook_name: object = None
    center_writing_weights: object = None
    k: object = None


def read_saelens(path: Path) -> StoredSae:
    config = _read_config(path.with_name("cfg.json"))
    architecture = config.architecture or "standard"

    weights = read_weights(path)
    if "scaling_factor" in weights and (weights["scaling_factor"] == 1).all():
        del weights["scaling_factor"]
    if "log_threshold" in weights:
        weights["threshold"] = np.exp(weights.pop("log_threshold"))
    require_tensors(weights, ["w_enc", "w_dec", "b_dec", *_TENSORS_OF_FEATURES[architecture]])

    if architecture == "gated":
        weights = _with_gate_as_threshold(weights)
    if architecture == "topk" and config.rescale_acts_by_decoder_norm:
        weights = _with_decoder_norms_in_encoder(weights)
    return StoredSae(common_form(weights, subtracts_b_dec=bool(config.apply_b_dec_to_input)), _stated(config))


def _read_config(path: Path) -> _SaeLensConfig:
    config = _flattened(read_config(path))
    if config.get("normalize_activations") in (True, "expected_average_only_in"):
        raise SteerlineError(
            "its normalize_activations is 'expected_average_only_in', whose factor is not in its files; "
            "load it with SAELens's from_pretrained, which folds the factor in, and save it again"
        )
    return supported_config(config, _SaeLensConfig)


def _flattened(config: dict[str, object]) -> dict[str, object]:
    """Returns the settings on one level, under their newest names. An outer setting that is not null comes first."""
    for name in _NESTED_SETTINGS:
        inner = config.get(name)
        if isinstance(inner, dict):
            outer = {key: value for key, value in config.items() if value is not None}
            config = inner | outer
    return {_NEWER_NAMES.get(key, key): value for key, value in config.items()}


def _stated(config: _SaeLensConfig) -> StatedSettings:
    stated = settings_of_hook(config.hook_name)
    if config.hook_name and "site" not in stated:
        raise unknown_hook(config.hook_name)
    stated["normalize"] = config.normalize_activations or "none"
    # SAELens takes a config that does not mention the start token to want one.
    stated["bos"] = config.prepend_bos is not False
    stated["center"] = config.center_writing_weights
    if config.architecture == "topk" or config.activation_fn == "topk":
        stated["k"] = config.k or 0  # a missing k is refused as 0, where None would mean that all may be active
    return stated


def _with_gate_as_threshold(weights: SaeWeights) -> SaeWeights:
    """Returns a gated SAE as one with thresholds.

    With `z = x @ w_enc`, a feature's magnitude is `gain * z + b_mag`, and its gate is open where `z + b_gate > 0`.
    That is just where the magnitude is over `b_mag - gain * b_gate`.
    """
    gain = np.exp(weights["r_mag"])  # [features]
    return weights | {
        "w_enc": weights["w_enc"] * gain,
        "b_enc": weights["b_mag"],
        "threshold": weights["b_mag"] - gain * weights["b_gate"],
    }


def _with_decoder_norms_in_encoder(weights: SaeWeights) -> SaeWeights:
    """Returns the same SAE with decoder rows of length 1, and each feature's activation larger by its row's norm."""
    norms = np.linalg.norm(weights["w_dec"], axis=1)  # [features]
    divisors = np.where(norms > 0, norms, 1)
    return weights | {
        "w_enc": weights["w_enc"] * norms,
        "b_enc": weights["b_enc"] * norms,
        "w_dec": weights["w_dec"] / divisors[:, None],
    }
