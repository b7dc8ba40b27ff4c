"""Swaps a decoder block's modules for faster ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from steerline_server.engines.torch.kernels import onednn, torch_ops
from steerline_server.engines.torch.kernels.attention import CompiledAttention
from steerline_server.engines.torch.kernels.library import Kernels, find_kernels
from steerline_server.engines.torch.kernels.modules import FusedAttention, Linear, Norm
from steerline_server.engines.torch.kernels.torch_ops import Weights
from steerline_server.engines.torch.readouts.head import is_plain_linear

_LARGEST_HEAD = 1 << 29  # bytes. The embedding or the exact logits still need its weights, so packing copies them.


class Swapper:
    """`products` names what the linear layers run on."""

    def __init__(self, kernels: Kernels | None, dtype: torch.dtype, device: torch.device) -> None:
        self._kernels = kernels
        self._packed: Callable[[Weights], torch.nn.Module] | None = None
        self._gated: Callable[[Weights, Weights], torch.nn.Module] = torch_ops.GatedLinear
        self.products = "torch-linear"
        features = torch.cpu.get_capabilities()
        # Our product uses x86's vector units, where it keeps up with oneDNN on many rows and is ahead on few; not AMX.
        if kernels and features.get("avx2") and not (dtype == torch.bfloat16 and features.get("amx_bf16")):
            self._packed, self._gated, self.products = partial(Linear, kernels), partial(Linear, kernels), "gemm.c"
        elif onednn.supports(dtype, device):
            self._packed, self._gated, self.products = onednn.Linear, onednn.GatedLinear, "onednn"

    def linears(self, block: torch.nn.Module) -> None:
        for parent in list(block.modules()):
            for name, child in parent.named_children():
                if self._packed and (weights := _weights(child)):
                    setattr(parent, name, self._packed(weights))

    def llama_parts(self, block: Any, activation: str | None, attention: object) -> bool:
        """The norms, gated MLP and attention of a block that is built as Llama's is. Says if attention is now fused."""
        own, mlp = block.self_attn, block.mlp
        for parent in (block, own):
            for name, child in parent.named_children():
                if name.endswith("norm"):
                    # A norm of the stream is float32 in a model of any dtype.
                    kernels = self._kernels and find_kernels(child.weight.dtype, child.weight.device)
                    setattr(parent, name, Norm(kernels, child) if kernels else torch_ops.Norm(child))
        found = [_weights(linear) for linear in (mlp.gate_proj, mlp.up_proj, own.q_proj, own.k_proj, own.v_proj)]
        if None in found:
            return False
        gate, up, *qkv = filter(None, found)
        if activation == "silu":
            block.mlp = _GatedMLP(self._gated(gate, up), mlp.down_proj)
        fused = FusedAttention if isinstance(attention, CompiledAttention) else torch_ops.Attention
        qkv_proj = (self._packed or torch_ops.Linear)(torch_ops.joined(*qkv))
        block.self_attn = fused(own, qkv_proj, [len(weight) for weight, _ in qkv])
        return True

    def head(self, head: torch.nn.Module) -> torch.nn.Module:
        weights = _weights(head)
        if self._kernels and self.products == "gemm.c" and weights and weights[0].nbytes <= _LARGEST_HEAD:
            return Linear(self._kernels, weights, unrounded=True)
        return head


class _GatedMLP(torch.nn.Module):
    def __init__(self, gate_up_proj: torch.nn.Module, down_proj: torch.nn.Module) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = gate_up_proj, down_proj

    def forward(self, x: torch.Tensor) -> Any:
        return self.down_proj(self.gate_up_proj(x))


def _weights(module: Any) -> Weights | None:
    """None for any other module, such as a quantised layer, and for a width that does not fill whole words."""
    if type(module) is not Conv1D and not is_plain_linear(module):
        return None
    weight = module.weight.T if type(module) is Conv1D else module.weight
    return (weight, module.bias) if weight.shape[1] % 2 == 0 else None
