"""Modules that run on the C kernels. Their packed weights replace the originals."""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from steerline_server.engines.torch.attention.interface import AttentionContext
from steerline_server.engines.torch.kernels.attention import CompiledAttention, StridedRows
from steerline_server.engines.torch.kernels.library import Kernels
from steerline_server.engines.torch.kernels.parts import LinearWeights, NormWeights
from steerline_server.engines.torch.kernels.torch_ops import FusedAttention


class Linear(torch.nn.Module):
    """One linear layer on `gemm.c`, or `silu(gate(x)) * up(x)` of two. With `unrounded`, the output is float32."""

    def __init__(self, kernels: Kernels, *layers: LinearWeights, unrounded: bool = False) -> None:
        super().__init__()
        self._kernels = kernels
        self._gated = len(layers) == 2
        self._unrounded = unrounded
        self._output_dtype = torch.float32 if unrounded else kernels.dtype

        words = []  # for each layer, [outputs, words]: the C reads 32 bits at a time, one float32 or two bfloat16
        biases = []  # for each layer, [outputs, 1]
        for weight, bias in layers:
            self._outputs, self._inputs = weight.shape
            words.append(weight.detach().contiguous().view(torch.int32))
            float32_bias = torch.zeros(self._outputs) if bias is None else bias.detach().float()
            biases.append(float32_bias[:, None])
        self._panels = _in_panels(words, kernels.panel_width)
        self._bias = _in_panels(biases, kernels.panel_width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self._kernels.checked(x, self._inputs)
        out = x.new_empty((*x.shape[:-1], self._outputs), dtype=self._output_dtype)
        rows = x.numel() // self._inputs
        self._kernels.gemm(
            out.data_ptr(),
            x.data_ptr(),
            self._panels.data_ptr(),
            self._bias.data_ptr(),
            rows,
            self._inputs,
            self._outputs,
            self._gated,
            self._unrounded,
        )
        return out


def _in_panels(matrices: Sequence[torch.Tensor], panel_width: int) -> torch.Tensor:
    """Packs one or two matrices, each [outputs, depth], as [panels, depth, panel width], with zeros in the last panel.

    Two matrices share each panel. With a width of 4, panel 0 has the outputs 0 and 1 of the first and then those of the
    second, panel 1 has the outputs 2 and 3 of each, and so on.
    """
    share = panel_width // len(matrices)
    shares = []
    for matrix in matrices:
        missing_outputs = -len(matrix) % share
        padded = pad(matrix, (0, 0, 0, missing_outputs)) if missing_outputs else matrix  # `pad` always copies
        shares.append(padded.unflatten(0, (-1, share)).mT)  # [panels, depth, share]
    return torch.cat(shares, 2).contiguous()


class Norm(torch.nn.Module):
    """An RMSNorm on `norm.c`."""

    def __init__(self, kernels: Kernels, weights: NormWeights) -> None:
        super().__init__()
        self._kernels = kernels
        self._weight = weights.weight.float()
        self._width = len(weights.weight)
        self._epsilon = weights.epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self._kernels.checked(x, self._width)
        out = torch.empty_like(x)
        rows = x.numel() // self._width
        self._kernels.norm(out.data_ptr(), x.data_ptr(), self._weight.data_ptr(), rows, self._width, self._epsilon)
        return out


class CompiledFusedAttention(FusedAttention):
    """Leaves the rotary embedding to `attention.c`, which reads q, k and v where their one product put them."""

    def _attend(self, qkv: torch.Tensor, context: AttentionContext, angles: torch.Tensor | None) -> torch.Tensor:
        assert isinstance(context.backend, CompiledAttention)
        q_width = self._query_heads * self._dim
        kv_width = self._kv_heads * self._dim
        start = qkv.data_ptr()
        stride = qkv.stride(1)
        element_bytes = qkv.element_size()
        q = StridedRows(start, stride)
        k = StridedRows(start + q_width * element_bytes, stride)
        v = StridedRows(start + (q_width + kv_width) * element_bytes, stride)
        if self._head_norms:
            raw_q, raw_k, _ = qkv.split([q_width, kv_width, kv_width], 2)
            # These two names keep the tensors alive while the C reads them.
            normed_q = self._head_norms.q(raw_q.unflatten(2, (-1, self._dim))).contiguous()
            normed_k = self._head_norms.k(raw_k.unflatten(2, (-1, self._dim))).contiguous()
            q = StridedRows(normed_q.data_ptr(), q_width)
            k = StridedRows(normed_k.data_ptr(), kv_width)
        return context.backend.attend_unchecked(q, k, v, self._query_heads, context, self._scoring, angles)
