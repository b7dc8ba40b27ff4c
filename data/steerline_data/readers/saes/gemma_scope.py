"""Gemma Scope's and Gemma Scope 2's files. Their site and layer are in their config, if any, or else in their path."""

import re
from pathlib import Path
from typing import Literal

import pydantic

from steerline_data.errors import SteerlineError
from steerline_data.readers.saes.files import (
    StatedSettings,
    StoredSae,
    common_form,
    read_config,
    read_weights,
    require_tensors,
    supported_config,
    unimplemented,
)
from steerline_data.readers.saes.hook_names import settings_of_hook

_LAYER_FOLDER = re.compile(r"layer_(\d{1,4})(?!\d)")
# Gemma Scope has a repository for each kind, and Gemma Scope 2 a folder.
_KIND_FOLDER = re.compile(
    r"gemma-scope-.*-(?P<repository>res|att|mlp|transcoders)"
    r"|(?P<folder>resid_post|attn_out|mlp_out|transcoder|clt|crosscoder)(?:_all)?"
)
_SITES_OF_KINDS = {
    "res": "resid_post",
    "resid_post": "resid_post",
    # Despite their names, the SAEs of attention read the input of its output projection.
    "att": "heads",
    "attn_out": "heads",
    "mlp": "mlp_out",
    "mlp_out": "mlp_out",
}


class _GemmaScopeConfig(pydantic.BaseModel, defer_build=True):
    architecture: Literal["jump_relu"] | None = None
    affine_connection: Literal[False] | None = None
    hf_hook_point_in: object = None
    hf_hook_point_out: object = None


def read_gemma_scope(path: Path) -> StoredSae:
    stated = _stated_by_path(path)
    config_path = path.with_name("config.json")
    if path.suffix != ".npz" and config_path.is_file():
        stated |= _stated_by_config(config_path)
    weights = read_weights(path)
    require_tensors(weights, ["w_enc", "b_enc", "w_dec", "b_dec", "threshold"])
    return StoredSae(common_form(weights, subtracts_b_dec=False), stated)


def _stated_by_path(path: Path) -> StatedSettings:
    """Returns the layer and the site that the folders name. Where several do, the one nearest to the file decides."""
    stated: StatedSettings = {}
    kind = None
    for folder in path.parts:
        name = folder.split("--")[-1]  # Hugging Face's cache calls a repository models--OWNER--NAME
        if match := _LAYER_FOLDER.match(folder):
            stated["layer"] = int(match[1])
        elif match := _KIND_FOLDER.fullmatch(name):
            kind = match["repository"] or match["folder"]
    if kind is not None:
        if kind not in _SITES_OF_KINDS:
            raise SteerlineError(f"it is in a folder of {kind}, and Steerline implements only autoencoders")
        stated["site"] = _SITES_OF_KINDS[kind]
    return stated


def _stated_by_config(path: Path) -> StatedSettings:
    config = supported_config(read_config(path), _GemmaScopeConfig)
    if config.hf_hook_point_out not in (None, config.hf_hook_point_in):  # a transcoder
        raise unimplemented("hf_hook_point_out", config.hf_hook_point_out)
    return settings_of_hook(config.hf_hook_point_in)
