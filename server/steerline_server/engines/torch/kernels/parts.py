"""Reads what the kernels need from a model's own modules, by the names that transformers gives their attributes."""

from typing import NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from steerline_server.engines.torch.kernels.half_weights import HalfMatrix
from steerline_server.engines.torch.kernels.panels import LinearWeights
from steerline_server.engines.torch.readouts.head import is_plain_linear


class NormWeights(NamedTuple):
    """An RMSNorm: `x / sqrt(mean(x^2) + epsilon) * weight`."""

    weight: torch.Tensor  # [width]
    epsilon: float


class HeadNorms(NamedTuple):
    """The norms that some families apply to each head of the queries and of the keys."""

    q: torch.nn.Module
    k: torch.nn.Module


class AttentionParts(NamedTuple):
    """An attention module of Llama's kind, but for its q, k and v projections."""

    o_proj: torch.nn.Module
    head_norms: HeadNorms | None
    head_dim: int
    scale: float
    rotates: bool  # whether it applies the rotary embedding


def linear_weights(module: torch.nn.Module) -> LinearWeights | None:
    """Returns a linear layer's weights, or None if the kernels cannot take its place.

    That is so for any other module, for a quantised layer, and for an odd number of inputs, which `gemm.c` reads in
    pairs in bfloat16.
    """
    is_conv1d = type(module) is Conv1D  # GPT-2's linear layer, whose weight is stored transposed
    if not (is_conv1d or is_plain_linear(module)):
        return None
    assert isinstance(module, Conv1D | torch.nn.Linear)
    weight: torch.Tensor = module.weight
    if isinstance(weight, HalfMatrix):
        assert isinstance(weight.held, torch.Tensor)  # it has not been packed
        weight = weight.held
    elif is_conv1d:
        weight = weight.T
    _, inputs = weight.shape
    return LinearWeights(weight, module.bias) if inputs % 2 == 0 else None


def joined(*layers: LinearWeights) -> LinearWeights:
    """Returns one layer whose outputs are those of the layers in turn. All of them have a bias, or none has."""
    weight = torch.cat([layer.weight for layer in layers])
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return LinearWeights(weight, torch.cat(biases) if biases else None)


def norm_weights(norm: torch.nn.Module) -> NormWeights:
    """Reads Llama's RMSNorm, or Gemma-3's, which stores each weight less one."""
    weight = norm.get_parameter("weight").detach()
    if type(norm).__name__ == "Gemma3RMSNorm":
        return NormWeights(1 + weight.float(), _number(norm, "eps"))
    return NormWeights(weight, _number(norm, "variance_epsilon"))


def attention_parts(attention: torch.nn.Module) -> AttentionParts:
    head_norms = None
    if hasattr(attention, "q_norm"):
        head_norms = HeadNorms(attention.get_submodule("q_norm"), attention.get_submodule("k_norm"))
    return AttentionParts(
        o_proj=attention.get_submodule("o_proj"),
        head_norms=head_norms,
        head_dim=int(_number(attention, "head_dim")),
        scale=_number(attention, "scaling"),
        rotates=bool(getattr(attention, "use_rope", True)),  # SmolLM3 leaves it out of some layers
    )


def _number(module: torch.nn.Module, name: str) -> float:
    """Reads a setting that the module's own class keeps, and that `torch.nn.Module` has no type for."""
    return float(getattr(module, name))
