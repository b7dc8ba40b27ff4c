"""Modules that run on the C kernels. Their packed weights replace the originals.

Autograd cannot see into the C. So each module takes another way when its input requires a gradient.
"""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import pad, rms_norm, silu

from steerline_server.engines.torch.attention.interface import AttentionContext
from steerline_server.engines.torch.kernels.attention import CompiledAttention, StridedRows
from steerline_server.engines.torch.kernels.frozen import frozen_product
from steerline_server.engines.torch.kernels.library import Kernels
from steerline_server.engines.torch.kernels.parts import LinearWeights, NormWeights
from steerline_server.engines.torch.kernels.torch_ops import FusedAttention

_TRANSPOSED_OUTPUTS = 1024  # a backward pass holds the transposed weights of at most so many outputs at a time


class Linear(torch.nn.Module):
    """One linear layer on `gemm.c`, or `silu(gate(x)) * up(x)` of two. With `unrounded`, the output is float32."""

    def __init__(self, kernels: Kernels, *layers: LinearWeights, unrounded: bool = False) -> None:
        super().__init__()
        self._kernels = kernels
        self._gated = len(layers) == 2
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
        if not x.requires_grad:
            return self._product(x, self._outputs, self._gated)
        columns = frozen_product(x, self._all_columns, self._input_gradient)
        if self._gated:
            gate, up = columns.unflatten(-1, (len(self._panels), 2, -1)).unbind(-2)  # each [..., panels, half a panel]
            columns = (silu(gate) * up).flatten(-2)
        return columns[..., : self._outputs]

    def of_float32(self, x: torch.Tensor) -> torch.Tensor:
        """Multiplies float32 inputs by bfloat16 weights, in far less time than widening those would take.

        An input is its rounding plus a remainder, and the two together keep 16 of its bits, where one keeps 8.
        """
        assert self._output_dtype == torch.float32 and not self._gated
        dtype = self._kernels.dtype
        rounded = x.to(dtype)
        remainder = self._kernels.checked((x - rounded).detach().to(dtype), self._inputs)
        out = x.new_empty((*x.shape[:-1], self._outputs))
        _gemm(self._kernels, out, remainder, self._panels, torch.zeros_like(self._bias), gated=False)
        return out.add_(self(rounded))

    def _product(self, x: torch.Tensor, outputs: int, gated: bool) -> torch.Tensor:
        out = x.new_empty((*x.shape[:-1], outputs), dtype=self._output_dtype)
        _gemm(self._kernels, out, x, self._panels, self._bias, gated)
        return out

    def _all_columns(self, x: torch.Tensor) -> torch.Tensor:
        """Returns [..., panels * panel width]: the product as the panels hold it, with their padding and no gate."""
        return self._product(x, len(self._panels) * self._kernels.panel_width, gated=False)

    def _input_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """Takes the gradient of `_all_columns`, and returns that of its input, [..., inputs] in float32."""
        kernels = self._kernels
        width = kernels.panel_width
        input_panels = math.ceil(self._inputs / width)
        no_bias = torch.zeros(input_panels, width)
        total = torch.zeros(*gradient.shape[:-1], self._inputs)
        term = torch.empty_like(total)
        panels_at_once = _TRANSPOSED_OUTPUTS // width
        column_runs = gradient.split(panels_at_once * width, -1)
        for panels, columns in zip(self._panels.split(panels_at_once), column_runs, strict=True):
            transposed = torch.empty(input_panels, columns.shape[-1], width, dtype=kernels.dtype)
            kernels.transpose_panels(transposed.data_ptr(), panels.data_ptr(), len(panels), self._inputs)
            _gemm(kernels, term, columns.to(kernels.dtype).contiguous(), transposed, no_bias, gated=False)
            total += term
        return total


def _gemm(
    kernels: Kernels, out: torch.Tensor, x: torch.Tensor, panels: torch.Tensor, bias: torch.Tensor, gated: bool
) -> None:
    """Fills `out`, [..., outputs], from `x`, [..., inputs]. Both are contiguous, and `out` may be float32."""
    inputs = x.shape[-1]
    outputs = out.shape[-1]
    rows = x.numel() // inputs
    unrounded = out.dtype == torch.float32
    kernels.gemm(
        out.data_ptr(), x.data_ptr(), panels.data_ptr(), bias.data_ptr(), rows, inputs, outputs, gated, unrounded
    )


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
        if x.requires_grad:
            return rms_norm(x.float(), [self._width], self._weight, self._epsilon).to(x.dtype)
        out = torch.empty_like(x)
        rows = x.numel() // self._width
        self._kernels.norm(out.data_ptr(), x.data_ptr(), self._weight.data_ptr(), rows, self._width, self._epsilon)
        return out


class CompiledFusedAttention(FusedAttention):
    """Leaves the rotary embedding to `attention.c`, which reads q, k and v where their one product put them."""

    def _attend(self, qkv: torch.Tensor, context: AttentionContext, angles: torch.Tensor | None) -> torch.Tensor:
        if not isinstance(context.backend, CompiledAttention):
            return super()._attend(qkv, context, angles)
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
