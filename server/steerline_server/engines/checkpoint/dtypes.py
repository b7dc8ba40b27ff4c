"""Finds the dtype in which a checkpoint keeps its weights."""

import math
from collections import Counter
from pathlib import Path

import torch
from safetensors import safe_open

from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.checkpoint.errors import loading

# By their names in a safetensors header. Narrower types and integers hold quantised weights.
_UNQUANTISED = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Returns the dtype that the configuration names, or else the one that most of the weights have.

    Only in the second case are the weights downloaded.
    """
    for config in (checkpoint.config, checkpoint.config.get_text_config()):
        if isinstance(config.dtype, torch.dtype):
            return config.dtype
    elements: Counter[torch.dtype] = Counter()
    with loading(checkpoint.name):
        for file in checkpoint.base.weights():
            count = _count_safetensors if file.suffix == ".safetensors" else _count_pickled
            elements += count(file)
    return max(elements, key=elements.__getitem__, default=torch.float32)


def _count_safetensors(path: Path) -> Counter[torch.dtype]:
    """Counts the elements of each unquantised dtype from the file's header."""
    elements: Counter[torch.dtype] = Counter()
    with safe_open(path, framework="pt", backend="pread") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_slice(name)
            if dtype := _UNQUANTISED.get(tensor.get_dtype()):
                elements[dtype] += math.prod(tensor.get_shape())
    return elements


def _count_pickled(path: Path) -> Counter[torch.dtype]:
    """Counts the elements of each unquantised dtype, and keeps none of them in memory."""
    elements: Counter[torch.dtype] = Counter()
    for tensor in torch.load(path, map_location="meta", weights_only=True).values():
        if tensor.dtype in _UNQUANTISED.values():
            elements[tensor.dtype] += tensor.numel()
    return elements
