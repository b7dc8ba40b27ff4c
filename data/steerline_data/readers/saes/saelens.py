"""SAELens's folders, from before and after its version 6."""

from pathlib import Path
from typing import Any

import numpy as np

from steerline_data.errors import SteerlineError
from steerline_data.readers.saes.files import (
    Found,
    Weights,
    common_form,
    place_of,
    read_config,
    read_weights,
    refuse_settings,
    require_tensors,
)

_RENAMED = {"hook_point": "hook_name", "hook_point_head_index": "hook_head_index", "activation_fn_str": "activation_fn"}
_TENSORS = {
    "standard": ["b_enc"],
    "topk": ["b_enc"],
    "jumprelu": ["b_enc", "threshold"],
    "gated": ["b_gate", "r_mag", "b_mag"],
}
_SUPPORTED: dict[str, list[Any]] = {
    "architecture": list(_TENSORS),
    "activation_fn": ["relu", "topk"],
    "normalize_activations": [False, "none", "constant_norm_rescale", "layer_norm"],
    "reshape_activations": ["none", "hook_z"],
    "hook_head_index": [],
    "signed": [False],
    # What TransformerLens did to the model's weights. These two move the heads' outputs.
    "fold_value_biases": [False],
    "refactor_factored_attn_matrices": [False],
}


def read_saelens(path: Path) -> tuple[Weights, Found]:
    config, weights = _flat(read_config(path.with_name("cfg.json"))), read_weights(path)
    if config.get("normalize_activations") in (True, "expected_average_only_in"):
        raise SteerlineError(
            "its normalize_activations is 'expected_average_only_in', whose factor is not in its files; "
            "load it with SAELens's from_pretrained, which folds the factor in, and save it again"
        )
    refuse_settings(config, _SUPPORTED)
    architecture = config.get("architecture") or "standard"
    if (weights.get("scaling_factor", np.ones(1)) == 1).all():
        weights.pop("scaling_factor", None)
    if "log_threshold" in weights:
        weights["threshold"] = np.exp(weights.pop("log_threshold"))
    require_tensors(weights, ["w_enc", "w_dec", "b_dec", *_TENSORS[architecture]])

    found = place_of(config.get("hook_name")) | {"normalize": config.get("normalize_activations") or "none"}
    if config.get("hook_name") and "site" not in found:
        raise SteerlineError(f"it reads {config['hook_name']!r:.80}, which is not among Steerline's sites")
    # SAELens takes a config that does not mention the start token to want one.
    found["bos"] = config.get("prepend_bos") is not False
    found["center"] = config.get("center_writing_weights")
    if "topk" in (architecture, config.get("activation_fn")):
        found["k"] = config.get("k") or 0
    if architecture == "gated":  # the gate is open just where the magnitude is over a threshold
        gain = np.exp(weights["r_mag"])
        threshold = weights["b_mag"] - gain * weights["b_gate"]
        weights |= {"w_enc": weights["w_enc"] * gain, "b_enc": weights["b_mag"], "threshold": threshold}
    if architecture == "topk" and config.get("rescale_acts_by_decoder_norm"):
        norms = np.linalg.norm(weights["w_dec"], axis=1)
        weights |= {name: weights[name] * norms for name in ("w_enc", "b_enc")}
        weights["w_dec"] = weights["w_dec"] / np.where(norms > 0, norms, 1)[:, None]
    return common_form(weights, bool(config.get("apply_b_dec_to_input", True))), found


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    for nested in ("metadata", "activation_fn_kwargs", "model_from_pretrained_kwargs"):
        if isinstance(config.get(nested), dict):
            config = config[nested] | {key: value for key, value in config.items() if value is not None}
    return {_RENAMED.get(key, key): value for key, value in config.items()}
