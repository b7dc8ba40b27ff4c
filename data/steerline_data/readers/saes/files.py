"""What the readers of SAEs share: their files, and the names that tools give to sites."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.text import read_text
from steerline_data.readers.vectors.arrays import as_float32
from steerline_data.readers.vectors.numpy_files import read_npz
from steerline_data.readers.vectors.safetensors_files import parse_safetensors
from steerline_data.sae_settings import SaeSettings

Weights = dict[str, NDArray[Any]]
Found = dict[str, Any]  # the fields of SaeSettings that the files give
_BLOCK = re.compile(r"(?:.*\.)?(?:blocks|layers|h)[._](\d{1,4})(?:\.(.+))?")
_SITES = {  # by what follows the block's name, in TransformerLens and among transformers' modules
    **dict.fromkeys(["hook_resid_pre", "hook_in", "input"], "resid_pre"),
    **dict.fromkeys(["attn.hook_z", "attn.o.hook_in", "self_attn.o_proj.input"], "heads"),
    **dict.fromkeys(["hook_attn_out", "attn.hook_out"], "attn_out"),
    **dict.fromkeys(["hook_resid_mid", "ln2.hook_in"], "resid_mid"),
    **dict.fromkeys(["mlp.hook_post", "mlp.out.hook_in"], "neurons"),
    **dict.fromkeys(["hook_mlp_out", "mlp.hook_out", "post_feedforward_layernorm.output"], "mlp_out"),
    **dict.fromkeys(["hook_resid_post", "hook_out", "output", ""], "resid_post"),
}
_MODULES = {"mlp": "mlp_out", "self_attn": "attn_out", "attn": "attn_out", "attention": "attn_out"}


def place_of(hook: object) -> Found:
    """The site and layer that a hook's or a module's name stands for. Empty if it names no block."""
    if not (match := _BLOCK.fullmatch(str(hook))):
        return {}
    if match[2] in _MODULES:
        return {"site": _MODULES[match[2]], "layer": int(match[1]), "module_output": True}
    if (within := match[2] or "") not in _SITES:
        raise SteerlineError(f"it reads {hook!r:.80}, which is not among Steerline's sites")
    return {"site": _SITES[within], "layer": int(match[1])}


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SteerlineError(f"{path.name} is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise SteerlineError(f"{path.name} must hold an object")
    return config


def read_weights(path: Path) -> Weights:
    """By their names in lower case."""
    found = read_npz(path) if path.suffix == ".npz" else parse_safetensors(path.read_bytes())[0]
    try:
        return {name.lower(): as_float32(array) for name, array in (found if isinstance(found, dict) else {}).items()}
    except ValueError as error:
        raise SteerlineError(f"{path.name}: {error}") from None


def require_tensors(weights: Weights, names: Collection[str]) -> None:
    """Exactly these, in shapes that fit: one more would be a setting that we ignore."""
    if missing := [name for name in names if name not in weights]:
        raise SteerlineError(f"it lacks the tensor {missing[0]!r}")
    if extra := [name for name in weights if name not in names]:
        raise SteerlineError(f"it has the tensor {extra[0]!r}, for a setting that Steerline does not implement")
    features, width = (*weights["w_dec"].shape, 0, 0)[:2]
    shapes = {"w_dec": (features, width), "w_enc": (width, features), "b_dec": (width,)}
    if odd := [name for name in names if weights[name].shape != shapes.get(name, (features,))]:
        raise SteerlineError(f"its tensor {odd[0]!r} has the shape {list(weights[odd[0]].shape)}, which does not fit")


def refuse_settings(config: Mapping[str, Any], supported: Mapping[str, Collection[Any]]) -> None:
    for name, values in supported.items():
        if config.get(name) is not None and config[name] not in values:
            raise SteerlineError(f"Steerline does not implement its setting {name}={config[name]!r:.60}")


def common_form(weights: Weights, subtracts_b_dec: bool) -> Weights:
    return {name: weights[name] for name in ("w_enc", "b_enc", "w_dec", "b_dec")} | {
        "b_in": weights["b_dec"] * subtracts_b_dec,
        "threshold": weights.get("threshold", np.zeros_like(weights["b_enc"])),
    }


def as_settings(found: Found) -> SaeSettings:
    try:
        return SaeSettings(**found)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise SteerlineError(f"its {first['loc'][0]} is {first['input']!r:.40}: {first['msg'].lower()}") from None
