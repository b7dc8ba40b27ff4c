"""Finds the dtype in which a checkpoint keeps its weights."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.checkpoint.errors import loading

# By their names in a safetensors header. Narrower types and integers hold quantised weights.
_UNQUANTISED = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class _StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Returns the dtype that the configuration names, or else the one that most of the weights have.

    Only in the second case are the weights downloaded.
    """
    for config in (checkpoint.config, checkpoint.config.get_text_config()):
        if isinstance(config.dtype, torch.dtype):
            return config.dtype
    elements: Counter[torch.dtype] = Counter()
    for tensor in _stored_tensors(checkpoint):
        elements[tensor.dtype] += math.prod(tensor.shape)
    return max(elements, key=elements.__getitem__, default=torch.float32)


def matrix_dtypes(checkpoint: Checkpoint) -> set[torch.dtype]:
    """Returns the dtypes of the tensors in its files that have two axes or more."""
    return {tensor.dtype for tensor in _stored_tensors(checkpoint) if len(tensor.shape) > 1}


def _stored_tensors(checkpoint: Checkpoint) -> list[_StoredTensor]:
    """Lists the tensors of an unquantised dtype, and keeps none of them in memory."""
    tensors = []
    with loading(checkpoint.name):
        for file in checkpoint.base.weights():
            tensors += _in_safetensors(file) if file.suffix == ".safetensors" else _in_pickle(file)
    return tensors


def _in_safetensors(path: Path) -> list[_StoredTensor]:
    tensors = []
    with safe_open(path, framework="pt", backend="pread") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_slice(name)
            if dtype := _UNQUANTISED.get(tensor.get_dtype()):
                tensors.append(_StoredTensor(dtype, tensor.get_shape()))
    return tensors


def _in_pickle(path: Path) -> list[_StoredTensor]:
    tensors = torch.load(path, map_location="meta", weights_only=True).values()
    return [_StoredTensor(tensor.dtype, tensor.shape) for tensor in tensors if tensor.dtype in _UNQUANTISED.values()]
