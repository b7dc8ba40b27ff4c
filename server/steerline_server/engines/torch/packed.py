"""Faster modules for a CPU. Weights are laid out once for oneDNN, which otherwise repacks them in every product."""

from typing import Any

import torch

from steerline_server.engines.torch.allocator import release_pages

_TYPICAL_ROWS = 256
_ROW_STEP = 16


class PackedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        """Uses `linear` up."""
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self.bias = None if linear.bias is None else linear.bias.detach().clone()
        release_pages(linear.weight)

    def forward(self, x: torch.Tensor, then: str = "none") -> Any:
        product = torch.ops.mkldnn._linear_pointwise(_padded(x), self.packed, self.bias, then, [], "")
        return product[..., : x.shape[-2], :]


class FusedMLP(torch.nn.Module):
    """A SiLU-gated MLP whose activation happens inside its product, in float32."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = mlp.gate_proj, mlp.up_proj, mlp.down_proj

    def forward(self, x: torch.Tensor) -> Any:
        padded = _padded(x)
        return self.down(self.gate(padded, "swish").mul_(self.up(padded)))[..., : x.shape[-2], :]


class Norm(torch.nn.Module):
    """Llama's RMSNorm, in fewer passes over memory."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.epsilon = norm.weight, norm.variance_epsilon

    def forward(self, x: torch.Tensor) -> Any:
        exact = x.to(torch.float32, copy=True)
        squares = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_()
        return exact.mul_(squares.div_(x.shape[-1]).add_(self.epsilon).rsqrt_()).to(x.dtype).mul_(self.weight)


def _padded(x: torch.Tensor) -> torch.Tensor:
    """oneDNN compiles a kernel for each new number of rows, which takes longer than a few more rows do."""
    spare = -x.shape[-2] % _ROW_STEP if x.shape[-2] > _ROW_STEP else 0
    return torch.nn.functional.pad(x, (0, 0, 0, spare)) if spare else x


def pack(block: Any, activation: str | None) -> None:
    """Swaps a decoder block's linear layers for packed ones, where oneDNN can run them."""
    linears = [
        (parent, name, child) for parent in (block.self_attn, block.mlp) for name, child in parent.named_children()
    ]
    linears = [(parent, name, child) for parent, name, child in linears if name.endswith("_proj")]
    if all(type(linear) is torch.nn.Linear and runs_on_onednn(linear.weight) for _, _, linear in linears):
        for parent, name, linear in linears:
            setattr(parent, name, PackedLinear(linear))
        if activation == "silu":
            block.mlp = FusedMLP(block.mlp)
        if hasattr(block.input_layernorm, "variance_epsilon"):  # Gemma's is another formula
            block.input_layernorm = Norm(block.input_layernorm)
            block.post_attention_layernorm = Norm(block.post_attention_layernorm)


def runs_on_onednn(weight: torch.Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
