"""Swaps a decoder block's modules for faster ones."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from steerline_server.engines.torch.attention.interface import AttentionBackend
from steerline_server.engines.torch.kernels import modules, onednn, torch_ops
from steerline_server.engines.torch.kernels.attention import CompiledAttention
from steerline_server.engines.torch.kernels.half_weights import HalfMatrix, pack_half_weights
from steerline_server.engines.torch.kernels.library import Kernels, find_kernels, has_wide_vectors
from steerline_server.engines.torch.kernels.panels import LinearWeights
from steerline_server.engines.torch.kernels.parts import attention_parts, joined, linear_weights, norm_weights

# A larger head is not packed. The embedding or the exact logits still need its weights, so packing would copy them.
_LARGEST_HEAD_BYTES = 1 << 29


class _Products(NamedTuple):
    """What the linear layers run on."""

    name: str
    linear: Callable[[LinearWeights], torch.nn.Module]
    gated_linear: Callable[[LinearWeights, LinearWeights], torch.nn.Module]  # from the gate and the up projection
    packs_weights: bool  # if not, a lone linear layer gains nothing from being swapped


class Swapper:
    def __init__(self, kernels: Kernels | None, dtype: torch.dtype, device: torch.device) -> None:
        self._kernels = kernels
        self._products = _fastest_products(kernels, dtype, device)
        self.products_name = self._products.name

    def linears(self, block: torch.nn.Module) -> None:
        """Swaps each plain linear layer in the block for one with packed weights, and packs its experts."""
        if not self._products.packs_weights:
            return
        for parent in list(block.modules()):
            for name, child in parent.named_children():
                if weights := linear_weights(child):
                    setattr(parent, name, self._products.linear(weights))
        pack_half_weights(block)

    def fuse_llama_block(self, block: torch.nn.Module, activation: str | None, backend: AttentionBackend) -> bool:
        """Swaps the norms, the gated MLP and the attention of a block that is built as Llama's is.

        Returns whether its attention is now a FusedAttention. With quantised projections, only the norms are swapped.
        """
        attention = block.get_submodule("self_attn")
        mlp = block.get_submodule("mlp")
        self._swap_norms(block)
        self._swap_norms(attention)

        gate, up = (linear_weights(mlp.get_submodule(name)) for name in ("gate_proj", "up_proj"))
        q, k, v = (linear_weights(attention.get_submodule(name)) for name in ("q_proj", "k_proj", "v_proj"))
        if not (gate and up and q and k and v):
            return False
        if activation == "silu":
            block.mlp = _GatedMLP(self._products.gated_linear(gate, up), mlp.get_submodule("down_proj"))
        fused = modules.CompiledFusedAttention if isinstance(backend, CompiledAttention) else torch_ops.FusedAttention
        qkv_proj = self._products.linear(joined(q, k, v))
        block.self_attn = fused(attention_parts(attention), qkv_proj, q_width=len(q.weight), kv_width=len(k.weight))
        return True

    def head(self, head: torch.nn.Module) -> torch.nn.Module:
        """Returns the head on `gemm.c`, with float32 logits, where that serves; and otherwise the head itself."""
        if self._kernels is None or self._products.name != "gemm.c":
            return head
        if isinstance(head.weight, HalfMatrix):
            head.weight.pack()  # in place, so an embedding that is tied to it reads the same memory
            return head
        weights = linear_weights(head)
        if weights is None or weights.weight.nbytes > _LARGEST_HEAD_BYTES:
            return head
        return modules.Linear(self._kernels, weights, unrounded=True)

    def _swap_norms(self, parent: torch.nn.Module) -> None:
        for name, child in parent.named_children():
            if name.endswith("norm"):
                setattr(parent, name, self._faster_norm(child))

    def _faster_norm(self, norm: torch.nn.Module) -> torch.nn.Module:
        # A norm of the stream is float32 in a model of any dtype, so it may need other kernels than the model's.
        stored = norm.get_parameter("weight")
        kernels = find_kernels(stored.dtype, stored.device) if self._kernels else None
        weights = norm_weights(norm)
        return modules.Norm(kernels, weights) if kernels else torch_ops.Norm(weights)


def _fastest_products(kernels: Kernels | None, dtype: torch.dtype, device: torch.device) -> _Products:
    # On x86's vector units, our product keeps up with oneDNN on many rows and is ahead on few. It does not use AMX.
    amx_serves = dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
    if kernels and has_wide_vectors() and not amx_serves:
        compiled = partial(_compiled_linear, dtype)
        return _Products("gemm.c", linear=compiled, gated_linear=compiled, packs_weights=True)
    if onednn.supports(dtype, device):
        return _Products("onednn", onednn.Linear, onednn.GatedLinear, packs_weights=True)
    return _Products("torch-linear", torch_ops.Linear, torch_ops.GatedLinear, packs_weights=False)


def _compiled_linear(dtype: torch.dtype, *layers: LinearWeights) -> modules.Linear:
    """Returns the layers on the `gemm.c` that computes in `dtype`, from weights of the dtype that they have."""
    weight = layers[0].weight
    kernels = find_kernels(dtype, weight.device, weight.dtype)
    if kernels is None:
        raise TypeError(f"gemm.c cannot multiply {dtype} by weights of {weight.dtype}")
    return modules.Linear(kernels, *layers)


class _GatedMLP(torch.nn.Module):
    def __init__(self, gate_up_proj: torch.nn.Module, down_proj: torch.nn.Module) -> None:
        super().__init__()
        self.gate_up_proj = gate_up_proj
        self.down_proj = down_proj  # under its old name, by which the `neurons` site is hooked

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.down_proj(self.gate_up_proj(x))
        return output
