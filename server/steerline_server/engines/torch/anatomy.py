"""Finding our way around any causal model of transformers."""

from typing import Any

import torch

from steerline_data.errors import SteerlineError


def decoder_blocks(model: Any) -> torch.nn.ModuleList:
    """The text layers, and not those of a vision tower beside them."""
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return module
    raise SteerlineError(f"cannot find the {count} decoder blocks of {type(model).__name__}")


def rope_switch(config: Any) -> int:
    """The length past which LongRoPE changes its frequencies for a whole batch; 0 for other models."""
    rope = getattr(config, "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else 0
