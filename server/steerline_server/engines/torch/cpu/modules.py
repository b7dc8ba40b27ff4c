"""Swaps a decoder block's modules for faster ones. Packed weights replace the originals."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from steerline_server.engines.torch.allocator import release_pages
from steerline_server.engines.torch.cpu import onednn
from steerline_server.engines.torch.cpu.kernels import Kernels


class Linear(torch.nn.Module):
    """One linear layer, or `silu(gate(x)) * up(x)` of two. Uses them up."""

    def __init__(self, kernels: Kernels, *linears: torch.nn.Linear) -> None:
        super().__init__()
        self._kernels, self._gated = kernels, len(linears) == 2
        self._outputs, self._inputs = linears[0].weight.shape
        width = kernels.panel_width // len(linears)

        def in_panels(parts: list[torch.Tensor]) -> torch.Tensor:
            """[outputs, depth] each, to [panels, depth, panel width]"""
            return torch.cat([pad(p, (0, 0, 0, -len(p) % width)).unflatten(0, (-1, width)).mT for p in parts], 2)

        biases = [torch.zeros(self._outputs) if one.bias is None else one.bias.detach().float() for one in linears]
        self._panels = in_panels([one.weight.detach().contiguous().view(torch.int32) for one in linears]).contiguous()
        self._bias = in_panels([bias[:, None] for bias in biases]).contiguous()
        for one in linears:
            release_pages(one.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, out = self._kernels.checked(x, self._inputs), x.new_empty(*x.shape[:-1], self._outputs)
        sizes = x.numel() // self._inputs, self._inputs, self._outputs
        self._kernels.call("product", out, x, self._panels, self._bias, *sizes, self._gated)
        return out


class Norm(torch.nn.Module):
    def __init__(self, kernels: Kernels, norm: Any) -> None:
        super().__init__()
        self._kernels, weight = kernels, norm.weight.detach().float()
        gemma = type(norm).__name__ == "Gemma3RMSNorm"
        self._weight, self._epsilon = (1 + weight, norm.eps) if gemma else (weight, norm.variance_epsilon)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        width = len(self._weight)
        x, out = self._kernels.checked(x, width), x.new_empty(x.shape)
        self._kernels.call("norm", out, x, self._weight, x.numel() // width, width, float(self._epsilon))
        return out


def speed_up(block: Any, activation: str | None, kernels: Kernels | None) -> None:
    for parent in (block, block.self_attn):
        for name, child in parent.named_children():
            if kernels and name.endswith("norm"):
                setattr(parent, name, Norm(kernels, child))

    if any(type(linear) is not torch.nn.Linear for _, _, linear in _linears(block)):  # such as quantised ones
        return
    mlp = block.mlp
    packed: Callable[..., torch.nn.Module]
    if kernels and _suits_our_product(block):
        packed = partial(Linear, kernels)
        if activation == "silu":
            block.mlp = torch.nn.Sequential(packed(mlp.gate_proj, mlp.up_proj), packed(mlp.down_proj))
    elif onednn.supports(mlp.up_proj.weight):
        packed = onednn.Linear
        if activation == "silu":
            block.mlp = onednn.GatedMLP(mlp)
    else:
        return
    for parent, name, linear in _linears(block):
        setattr(parent, name, packed(linear))


def _linears(block: Any) -> list[tuple[Any, str, Any]]:
    parents = block.self_attn, block.mlp
    return [(p, name, child) for p in parents for name, child in p.named_children() if name.endswith("_proj")]


def _suits_our_product(block: Any) -> bool:
    """It uses x86's vector units, where it keeps up with oneDNN on many rows and is ahead on few, but not AMX."""
    features, weights = torch.cpu.get_capabilities(), [linear.weight for _, _, linear in _linears(block)]
    on_amx = weights[0].dtype == torch.bfloat16 and features.get("amx_bf16")
    return bool(features.get("avx2")) and not on_amx and all(weight.shape[1] % 2 == 0 for weight in weights)
