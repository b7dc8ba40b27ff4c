"""Linear layers whose weights are laid out once for oneDNN, which otherwise repacks them in every product."""

import torch

from steerline_server.engines.torch.kernels.frozen import frozen_product
from steerline_server.engines.torch.kernels.panels import LinearWeights

_TYPICAL_ROWS = 256  # the size of product that oneDNN chooses the layout for
_ROW_STEP = 16
_PRIVATE_OPS = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")  # torch may drop them


class Linear(torch.nn.Module):
    def __init__(self, weights: LinearWeights) -> None:
        super().__init__()
        weight, bias = weights
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _TYPICAL_ROWS)
        self.bias = None if bias is None else bias.detach().clone()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad:
            return frozen_product(x, self.product, self._input_gradient)
        return self.product(x)

    def product(self, x: torch.Tensor, activation: str = "none") -> torch.Tensor:
        """Takes [..., rows, inputs], and returns [..., rows, outputs]. `activation` is oneDNN's name for one."""
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            _padded(x), self.packed, self.bias, attr=activation, scalars=[], algorithm=""
        )
        return product[..., : x.shape[-2], :]

    def _input_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """oneDNN has no transposed product on packed weights, so this one layer's are unpacked for the moment."""
        weight: torch.Tensor = self.packed.to_dense()  # [outputs, inputs]
        return gradient @ weight


class GatedLinear(torch.nn.Module):
    """Computes `silu(gate(x)) * up(x)`. The activation happens inside the gate's product, in float32."""

    def __init__(self, gate: LinearWeights, up: LinearWeights) -> None:
        super().__init__()
        self.gate = Linear(gate)
        self.up = Linear(up)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad:
            gated: torch.Tensor = torch.nn.functional.silu(self.gate(x)) * self.up(x)
            return gated
        padded = _padded(x)  # once, for both products
        gates = self.gate.product(padded, "swish")  # which is SiLU
        return gates.mul_(self.up(padded))[..., : x.shape[-2], :]


def _padded(x: torch.Tensor) -> torch.Tensor:
    """Adds rows of zeros up to a multiple of _ROW_STEP, unless there are only a few rows.

    oneDNN compiles a kernel for each new number of rows, which takes longer than a few more rows do.
    """
    rows = x.shape[-2]
    missing = -rows % _ROW_STEP
    if rows <= _ROW_STEP or not missing:
        return x
    return torch.nn.functional.pad(x, (0, 0, 0, missing))


def supports(dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not all(hasattr(torch.ops.mkldnn, name) for name in _PRIVATE_OPS):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32
