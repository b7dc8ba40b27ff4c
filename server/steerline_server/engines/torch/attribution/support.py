"""Which models' logits and edges can be taken apart. Each function returns the refusal, or '' if there is none."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from steerline_data.layers import format_layers
from steerline_data.sites import QKV
from steerline_server.engines.base import ModelInfo, never_pause, nothing_follows
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.logit_attribution import DirectEffects, LogitAttribution
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.own_pass import FAILURES, own_pass
from steerline_server.engines.torch.plain.path import PlainPath
from steerline_server.engines.torch.readouts.head import is_plain_linear

_WRITING_SITES = ("resid_pre", "heads", "attn_out", "mlp_out")  # with these, the stream is the sum of what they add
# The error that the trial allows, as a share of the parts' sizes: in float32, and in half precision or when quantised.
_ROUNDING = 1e-4
_COARSE_ROUNDING = 0.02


def why_no_direct_effects(model: PreTrainedModel, info: ModelInfo) -> str:
    if cause := _not_at_every_layer(info, _WRITING_SITES):
        return _refusal(info, "logit_attribution", cause)
    if not is_plain_linear(model.get_output_embeddings()):
        return _refusal(info, "logit_attribution", "its head is quantised")
    return ""


def why_direct_effects_fail(model: PreTrainedModel, info: ModelInfo, path: PlainPath) -> str:
    """Tries a model on the plain path, of which nobody has said what it does after its heads and after its blocks."""
    own = own_pass(model)
    logits = own.logits[-1, : info.vocabulary]
    if cap := getattr(model.config.get_text_config(), "final_logit_softcapping", None):
        logits = (logits / cap).atanh() * cap
    choices = (int(logits.argmax()), int(logits.argmin()))
    readout = LogitAttribution(len(own.tokens) - 1, choices, held_bytes=0)
    item = Item(tuple(own.tokens.tolist()), CaseList([()]), (readout,))
    try:
        with torch.inference_mode():
            [output] = path.run([item], never_pause, nothing_follows).outputs
    except FAILURES as failure:
        if is_out_of_memory(failure):
            raise
        return _refusal(info, "logit_attribution", f"its layers are of an unknown kind ({type(failure).__name__})")

    effects = output.of(DirectEffects)
    parts = [effects.embedding, *effects.heads.ravel(), *effects.mlps, effects.biases]
    error = abs(sum(parts) - float(logits.max() - logits.min()))
    share = _COARSE_ROUNDING if own.rounds_coarsely else _ROUNDING
    if error <= share * sum(map(abs, parts)):
        return ""
    return _refusal(info, "logit_attribution", "its logits are not the sum of what its heads and MLPs add")


def why_no_edges(info: ModelInfo) -> str:
    if "gradients" in info.refusals:
        return info.refusals["gradients"]
    if info.path == "plain":
        return _refusal(info, "circuit", f"that needs the shared path, and {info.path_reason}")
    if cause := _not_at_every_layer(info, (*_WRITING_SITES, *QKV)):
        return _refusal(info, "circuit", cause)
    return ""


def _not_at_every_layer(info: ModelInfo, sites: Sequence[str]) -> str:
    """Says which of the sites is lacking in some layer, or is not equally wide in all; or returns ''."""
    for site in sites:
        if site not in info.site_widths:
            return f"it has no site {site!r}"
        if lacking := [layer for layer in range(info.layers) if not info.by_layer.at(layer, site)]:
            return f"it has no site {site!r} at the layers {format_layers(lacking)}"
        if site in info.layer_widths:
            return f"its site {site!r} is not equally wide at all layers"
    return ""


def _refusal(info: ModelInfo, call: str, cause: str) -> str:
    return f"{info.model} does not support {call!r}: {cause}; `patch` measures the effects of its sites"
