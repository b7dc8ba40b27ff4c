"""The names that other tools give to sites, such as blocks.2.hook_resid_pre or model.layers.3.mlp."""

import re

from steerline_data.errors import SteerlineError
from steerline_data.readers.saes.files import StatedSettings

_HOOK_NAME = re.compile(r"(?:.*\.)?(?:blocks|layers|h)[._](?P<layer>\d{1,4})(?:\.(?P<within_block>.+))?")
# By what follows the block's name, in TransformerLens and among transformers' modules.
_SITES = {
    **dict.fromkeys(["hook_resid_pre", "hook_in", "input"], "resid_pre"),
    **dict.fromkeys(["attn.hook_z", "attn.o.hook_in", "self_attn.o_proj.input"], "heads"),
    **dict.fromkeys(["hook_attn_out", "attn.hook_out"], "attn_out"),
    **dict.fromkeys(["hook_resid_mid", "ln2.hook_in"], "resid_mid"),
    **dict.fromkeys(["mlp.hook_post", "mlp.out.hook_in"], "neurons"),
    **dict.fromkeys(["hook_mlp_out", "mlp.hook_out", "post_feedforward_layernorm.output"], "mlp_out"),
    **dict.fromkeys(["hook_resid_post", "hook_out", "output", ""], "resid_post"),
}
# A module's own output is the site only in a model that puts no norm after it, which the server checks.
_SITES_OF_MODULES = {"mlp": "mlp_out", "self_attn": "attn_out", "attn": "attn_out", "attention": "attn_out"}


def settings_of_hook(hook_name: object) -> StatedSettings:
    """Returns the site and layer that a hook's or a module's name stands for, and nothing if it names no block."""
    match = _HOOK_NAME.fullmatch(str(hook_name))
    if not match:
        return {}
    layer = int(match["layer"])
    within_block = match["within_block"] or ""
    if within_block in _SITES_OF_MODULES:
        return {"site": _SITES_OF_MODULES[within_block], "layer": layer, "module_output": True}
    if within_block not in _SITES:
        raise unknown_hook(hook_name)
    return {"site": _SITES[within_block], "layer": layer}


def unknown_hook(hook_name: object) -> SteerlineError:
    return SteerlineError(f"it reads {hook_name!r:.80}, which is not among Steerline's sites")
