"""Modules that run on the C kernels. Their packed weights replace the originals.

Autograd cannot see into the C. So each module takes another way when its input requires a gradient.
"""

import torch
from torch.nn.functional import rms_norm

from steerline_server.engines.torch.attention.interface import AttentionContext
from steerline_server.engines.torch.kernels.attention import CompiledAttention, StridedRows
from steerline_server.engines.torch.kernels.library import Kernels
from steerline_server.engines.torch.kernels.panels import LinearWeights, Panels
from steerline_server.engines.torch.kernels.parts import NormWeights
from steerline_server.engines.torch.kernels.torch_ops import FusedAttention


class Linear(torch.nn.Module):
    """One linear layer on `gemm.c`, or `silu(gate(x)) * up(x)` of two. With `unrounded`, the output is float32."""

    def __init__(self, kernels: Kernels, *layers: LinearWeights, unrounded: bool = False) -> None:
        super().__init__()
        self.panels = Panels(kernels, *layers)
        self._unrounded = unrounded

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.panels.product(x, self._unrounded)


class Norm(torch.nn.Module):
    """An RMSNorm on `norm.c`."""

    def __init__(self, kernels: Kernels, weights: NormWeights) -> None:
        super().__init__()
        self._kernels = kernels
        self.float32_weight = weights.weight.float()
        self._width = len(weights.weight)
        self.epsilon = weights.epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self._kernels.checked(x, self._width)
        if x.requires_grad:
            return rms_norm(x.float(), [self._width], self.float32_weight, self.epsilon).to(x.dtype)
        out = torch.empty_like(x)
        rows = x.numel() // self._width
        self._kernels.norm(
            out.data_ptr(), x.data_ptr(), self.float32_weight.data_ptr(), rows, self._width, self.epsilon
        )
        return out


class CompiledFusedAttention(FusedAttention):
    """Leaves the rotary embedding to `attention.c`, which reads q, k and v where their one product put them."""

    def _attend(self, qkv: torch.Tensor, context: AttentionContext, angles: torch.Tensor | None) -> torch.Tensor:
        if not isinstance(context.backend, CompiledAttention):
            return super()._attend(qkv, context, angles)
        q_width = self.query_heads * self._dim
        kv_width = self._kv_heads * self._dim
        start = qkv.data_ptr()
        stride = qkv.stride(1)
        element_bytes = qkv.element_size()
        q = StridedRows(start, stride)
        k = StridedRows(start + q_width * element_bytes, stride)
        v = StridedRows(start + (q_width + kv_width) * element_bytes, stride)
        if self.head_norms:
            raw_q, raw_k, _ = qkv.split([q_width, kv_width, kv_width], 2)
            # These two names keep the tensors alive while the C reads them.
            normed_q = self.head_norms.q(raw_q.unflatten(2, (-1, self._dim))).contiguous()
            normed_k = self.head_norms.k(raw_k.unflatten(2, (-1, self._dim))).contiguous()
            q = StridedRows(normed_q.data_ptr(), q_width)
            k = StridedRows(normed_k.data_ptr(), kv_width)
        output = context.backend.attend_unchecked(q, k, v, self.query_heads, context, self.scoring, angles)
        if context.read_queries:  # The C keeps no rotated query. So these are rotated again, in float32 as it does.
            unrotated = normed_q if self.head_norms else qkv[..., :q_width]
            queries = unrotated.reshape(-1, self.query_heads, self._dim).float()
            if angles is not None:
                queries = self._rotated(queries, angles, context.chunk)
            context.read_queries(queries, context, self.scoring)
        return output
