"""A linear layer's weights, packed for `gemm.c`: their product, its gradient, and the way back to their rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad, silu

from steerline_server.engines.torch.huge_pages import Arena
from steerline_server.engines.torch.kernels.frozen import frozen_product
from steerline_server.engines.torch.kernels.library import Kernels

_TRANSPOSED_OUTPUTS = 1024  # a backward pass holds the transposed weights of at most so many outputs at a time
_ARENA = Arena()


class LinearWeights(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None  # [outputs]


class Panels:
    """Holds one layer, or the two of `silu(gate(x)) * up(x)`. Their weights are in the kernels' `weights_dtype`."""

    def __init__(self, kernels: Kernels, *layers: LinearWeights) -> None:
        self.kernels = kernels
        self.gated = len(layers) == 2
        self.outputs, self.inputs = layers[0].weight.shape

        matrices = []  # for each layer, [outputs, words]
        biases = []  # for each layer, [outputs, 1]
        for weight, bias in layers:
            if weight.dtype != kernels.weights_dtype:
                raise TypeError(f"expected weights of {kernels.weights_dtype}, not of {weight.dtype}")
            matrix = weight.detach()
            if kernels.dtype == torch.bfloat16:  # a word of x is then two inputs, whose weights stay together
                matrix = matrix.contiguous().view(torch.int32)
            matrices.append(matrix)
            float32_bias = torch.zeros(self.outputs) if bias is None else bias.detach().float()
            biases.append(float32_bias[:, None])
        self.weights = _in_panels(matrices, kernels.panel_width)  # [panels, words, panel width]
        self.bias = _in_panels(biases, kernels.panel_width)  # [panels, 1, panel width]

    def product(self, x: torch.Tensor, unrounded: bool = False) -> torch.Tensor:
        """Takes [..., inputs], and returns [..., outputs]: in float32 if `unrounded`, and else in the dtype of `x`."""
        x = self.kernels.checked(x, self.inputs)
        dtype = torch.float32 if unrounded else x.dtype
        if not x.requires_grad:
            out = x.new_empty((*x.shape[:-1], self.outputs), dtype=dtype)
            return _gemm(self.kernels, out, x, self.weights, self.bias, self.gated)

        # Autograd cannot see into the C, so there the gate is left to PyTorch.
        def all_columns(x: torch.Tensor) -> torch.Tensor:
            out = x.new_empty((*x.shape[:-1], self.bias.numel()), dtype=dtype)  # with the last panel's padding
            return _gemm(self.kernels, out, x, self.weights, self.bias, gated=False)

        columns = frozen_product(x, all_columns, self._input_gradient)
        if self.gated:
            gate, up = columns.unflatten(-1, (len(self.weights), 2, -1)).unbind(-2)  # each [..., panels, half a panel]
            columns = (silu(gate) * up).flatten(-2)
        return columns[..., : self.outputs]

    def product_of_float32(self, x: torch.Tensor) -> torch.Tensor:
        """Multiplies float32 inputs on the kernels for bfloat16, and returns float32.

        An input is its rounding plus a remainder, and the two together keep 16 of its bits, where one keeps 8.
        """
        assert not self.gated
        dtype = self.kernels.dtype
        rounded = x.to(dtype)
        remainder = self.kernels.checked((x - rounded).detach().to(dtype), self.inputs)
        out = x.new_empty((*x.shape[:-1], self.outputs))
        _gemm(self.kernels, out, remainder, self.weights, torch.zeros_like(self.bias), gated=False)
        return out.add_(self.product(rounded, unrounded=True))

    def rows(self, outputs: torch.Tensor) -> torch.Tensor:
        """Returns the weights of these outputs, [*outputs.shape, inputs]."""
        assert self.kernels.dtype == torch.float32 and not self.gated  # so that a panel's column is one output's
        if ((outputs < 0) | (outputs >= self.outputs)).any():  # some of which would find the last panel's padding
            raise IndexError(f"a row is out of range; there are {self.outputs}")
        width = self.kernels.panel_width
        return self.weights[outputs // width, :, outputs % width]

    def unpacked(self) -> torch.Tensor:
        """Returns the weights as they were given, [outputs, inputs]."""
        assert not self.gated
        by_output = self.weights.mT.reshape(-1, self.weights.shape[1])  # [outputs and the last panel's padding, words]
        return by_output[: self.outputs].contiguous().view(self.kernels.weights_dtype)

    def _input_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """Takes the gradient of all the panels' columns, and returns that of their input, [..., inputs] in float32."""
        kernels = self.kernels
        width = kernels.panel_width
        input_panels = math.ceil(self.inputs / width)
        no_bias = torch.zeros(input_panels, width)
        total = torch.zeros(*gradient.shape[:-1], self.inputs)
        term = torch.empty_like(total)
        panels_at_once = _TRANSPOSED_OUTPUTS // width
        column_runs = gradient.split(panels_at_once * width, -1)
        for panels, columns in zip(self.weights.split(panels_at_once), column_runs, strict=True):
            transposed = torch.empty(input_panels, columns.shape[-1], width, dtype=kernels.weights_dtype)
            kernels.transpose_panels(transposed.data_ptr(), panels.data_ptr(), len(panels), self.inputs)
            total += _gemm(kernels, term, columns.to(kernels.dtype).contiguous(), transposed, no_bias, gated=False)
        return total


def _gemm(
    kernels: Kernels, out: torch.Tensor, x: torch.Tensor, panels: torch.Tensor, bias: torch.Tensor, gated: bool
) -> torch.Tensor:
    """Fills `out`, [..., outputs], from `x`, [..., inputs], and returns it. Both are contiguous."""
    inputs = x.shape[-1]
    outputs = out.shape[-1]
    rows = x.numel() // inputs
    unrounded = out.dtype == torch.float32
    kernels.gemm(
        out.data_ptr(), x.data_ptr(), panels.data_ptr(), bias.data_ptr(), rows, inputs, outputs, gated, unrounded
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
    panel_count, depth, _ = shares[0].shape
    return torch.cat(shares, 2, out=_ARENA.empty((panel_count, depth, panel_width), matrices[0].dtype))
