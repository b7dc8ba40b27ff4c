"""Chooses the class of transformers that a checkpoint loads into."""

import copy

import torch
import transformers

from steerline_server.engines.checkpoint import Checkpoint

AutoClass = type[transformers.AutoModelForCausalLM] | type[transformers.AutoModelForImageTextToText]

# Model types with a vision tower, which is loaded but never run. Others are not let in untested, since some let a
# prompt's tokens attend to later ones. tests/server/test_vision_models.py compares each with the reference.
ONLY_WITH_TOWER = ("mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
WITH_OR_WITHOUT_TOWER = ("qwen3_5", "qwen3_5_moe")


def auto_class(checkpoint: Checkpoint, adapter_needs_tower: bool = False) -> AutoClass:
    """Returns the causal class, unless the model has none or its adapter was trained on the class with the tower."""
    model_type = checkpoint.config.model_type
    if _own_code(checkpoint):
        return transformers.AutoModelForCausalLM
    if model_type in ONLY_WITH_TOWER or (adapter_needs_tower and model_type in WITH_OR_WITHOUT_TOWER):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def outline(checkpoint: Checkpoint, auto: AutoClass) -> transformers.PreTrainedModel:
    """Returns the model without its weights. It has their number, and the class and configuration that they need."""
    options: dict[str, object] = {"trust_remote_code": checkpoint.trust_remote_code}
    own_code = _own_code(checkpoint)
    # "other/repository--module.Class" is code from elsewhere, where this commit means nothing.
    if own_code and "--" not in own_code:
        options["code_revision"] = checkpoint.base.commit
    with torch.device("meta"):
        config = copy.deepcopy(checkpoint.config)
        model: transformers.PreTrainedModel = auto.from_config(config, **options)  # type: ignore[no-untyped-call]
    return model


def _own_code(checkpoint: Checkpoint) -> str | None:
    """Returns the name of the checkpoint's own causal class, if it has one that we may run."""
    classes: dict[str, str] = getattr(checkpoint.config, "auto_map", {})
    return classes.get("AutoModelForCausalLM") if checkpoint.trust_remote_code else None
