"""Linear layers whose weights are laid out once for oneDNN, which otherwise repacks them in every product."""

from typing import Any

import torch

from steerline_server.engines.torch.allocator import release_pages

_TYPICAL_ROWS = 256
_ROW_STEP = 16


class Linear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        """Uses `linear` up."""
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self.bias = None if linear.bias is None else linear.bias.detach().clone()
        release_pages(linear.weight)

    def forward(self, x: torch.Tensor, then: str = "none") -> Any:
        product = torch.ops.mkldnn._linear_pointwise(_padded(x), self.packed, self.bias, then, [], "")
        return product[..., : x.shape[-2], :]


class GatedMLP(torch.nn.Module):
    """A SiLU-gated MLP whose activation happens inside its product, in float32."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = Linear(mlp.gate_proj), Linear(mlp.up_proj), Linear(mlp.down_proj)

    def forward(self, x: torch.Tensor) -> Any:
        padded = _padded(x)
        return self.down(self.gate(padded, "swish").mul_(self.up(padded)))[..., : x.shape[-2], :]


def _padded(x: torch.Tensor) -> torch.Tensor:
    """oneDNN compiles a kernel for each new number of rows, which takes longer than a few more rows do."""
    spare = -x.shape[-2] % _ROW_STEP if x.shape[-2] > _ROW_STEP else 0
    return torch.nn.functional.pad(x, (0, 0, 0, spare)) if spare else x


def supports(weight: torch.Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
