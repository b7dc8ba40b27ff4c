"""Linear layers whose weights are laid out once for oneDNN, which otherwise repacks them in every product."""

from typing import Any

import torch

from steerline_server.engines.torch.allocator import release_pages

_TYPICAL_ROWS = 256


class PackedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        """Uses `linear` up."""
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self.bias = None if linear.bias is None else linear.bias.detach().clone()
        release_pages(linear.weight)

    def forward(self, x: torch.Tensor, then: str = "none") -> Any:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, then, [], "")

    def times(self, x: torch.Tensor, other: torch.Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise.binary(x, other, self.packed, self.bias, "mul")


class FusedMLP(torch.nn.Module):
    """A SiLU-gated MLP whose activation and gating happen inside its products, in float32."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = mlp.gate_proj, mlp.up_proj, mlp.down_proj

    def forward(self, x: torch.Tensor) -> Any:
        return self.down(self.up.times(x, self.gate(x, "swish")))


def pack(block: Any, activation: str | None) -> None:
    """Swaps a decoder block's linear layers for packed ones, where oneDNN can run them."""
    linears = [
        (parent, name, child) for parent in (block.self_attn, block.mlp) for name, child in parent.named_children()
    ]
    linears = [(parent, name, child) for parent, name, child in linears if name.endswith("_proj")]
    if all(type(linear) is torch.nn.Linear and _packable(linear.weight) for _, _, linear in linears):
        for parent, name, linear in linears:
            setattr(parent, name, PackedLinear(linear))
        if activation == "silu":
            block.mlp = FusedMLP(block.mlp)


def _packable(weight: torch.Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
