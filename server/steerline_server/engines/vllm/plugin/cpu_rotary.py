"""Works round a fault of vLLM's rotary kernel for CPUs, which eager mode uses.

Given queries as [tokens, heads, width], as in LFM2, it takes one head's stride for a token's, and rotates the wrong
numbers. vLLM's own code in PyTorch takes either shape.
"""

from types import MethodType
from typing import Any

import torch
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


def mend_rotary_embeddings(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, RotaryEmbedding):
            module.forward = MethodType(_forward, module)


def _forward(rotary: Any, positions: torch.Tensor, query: torch.Tensor, *args: object, **named: object) -> object:
    if query.ndim == 3:
        return rotary.forward_native(positions, query, *args, **named)
    return type(rotary).forward(rotary, positions, query, *args, **named)
