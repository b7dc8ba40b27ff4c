"""Modules on the C kernels. Their packed weights replace the originals."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from steerline_server.engines.torch.attention.interface import AttentionContext
from steerline_server.engines.torch.kernels.attention import CompiledAttention, StridedRows
from steerline_server.engines.torch.kernels.library import Kernels
from steerline_server.engines.torch.kernels.torch_ops import Attention, Weights, norm_weight


class Linear(torch.nn.Module):
    """One linear layer, or `silu(gate(x)) * up(x)` of two. With `unrounded`, the output is float32."""

    def __init__(self, kernels: Kernels, *layers: Weights, unrounded: bool = False) -> None:
        super().__init__()
        self._kernels, self._flags = kernels, (len(layers) == 2, unrounded)
        self._dtype = torch.float32 if unrounded else kernels.dtype
        self._outputs, self._inputs = layers[0][0].shape
        width = kernels.panel_width // len(layers)

        def in_panels(parts: Sequence[torch.Tensor]) -> torch.Tensor:
            """[outputs, depth] each, to [panels, depth, panel width]"""
            spare = -self._outputs % width
            whole = [pad(part, (0, 0, 0, spare)) for part in parts] if spare else parts  # `pad` always copies
            return torch.cat([part.unflatten(0, (-1, width)).mT for part in whole], 2)

        biases = [torch.zeros(self._outputs) if bias is None else bias.detach().float() for _, bias in layers]
        self._panels = in_panels([weight.detach().contiguous().view(torch.int32) for weight, _ in layers]).contiguous()
        self._bias = in_panels([bias[:, None] for bias in biases]).contiguous()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, out = self._kernels.checked(x, self._inputs), x.new_empty((*x.shape[:-1], self._outputs), dtype=self._dtype)
        pointers = out.data_ptr(), x.data_ptr(), self._panels.data_ptr(), self._bias.data_ptr()
        self._kernels.gemm(*pointers, x.numel() // self._inputs, self._inputs, self._outputs, *self._flags)
        return out


class Norm(torch.nn.Module):
    def __init__(self, kernels: Kernels, norm: Any) -> None:
        super().__init__()
        weight, self._epsilon = norm_weight(norm)
        self._kernels, self._weight, self._width = kernels, weight.float(), len(weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self._kernels.checked(x, self._width)
        out, sizes = torch.empty_like(x), (x.numel() // self._width, self._width)
        self._kernels.norm(out.data_ptr(), x.data_ptr(), self._weight.data_ptr(), *sizes, self._epsilon)
        return out


class FusedAttention(Attention):
    """With the rotary embedding inside `attention.c`."""

    def _attend(self, qkv: torch.Tensor, context: AttentionContext, angles: torch.Tensor | None) -> torch.Tensor:
        assert isinstance(context.backend, CompiledAttention)
        q_width, k_width, _ = self._widths
        start = qkv.data_ptr()
        stride = qkv.stride(1)
        element_bytes = qkv.element_size()
        q = StridedRows(start, stride)
        k = StridedRows(start + q_width * element_bytes, stride)
        v = StridedRows(start + (q_width + k_width) * element_bytes, stride)
        if self._head_norms:
            parts = (part.unflatten(2, (-1, self._dim)) for part in qkv.split(self._widths, 2))
            normed_q, normed_k = [norm(part).contiguous() for norm, part in zip(self._head_norms, parts, strict=False)]
            q = StridedRows(normed_q.data_ptr(), q_width)
            k = StridedRows(normed_k.data_ptr(), k_width)
        return context.backend.attend_unchecked(q, k, v, q_width // self._dim, context, self._scoring, angles)
