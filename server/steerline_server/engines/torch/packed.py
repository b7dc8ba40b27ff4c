"""Linear layers whose weights are laid out once for oneDNN, which otherwise repacks them in every product."""

import torch

_TYPICAL_ROWS = 256


class PackedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.detach().clone()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return product


def pack_linears(module: torch.nn.Module) -> None:
    """Replaces each linear layer below `module` that oneDNN can run."""
    for name, child in module.named_children():
        if type(child) is torch.nn.Linear and _packable(child.weight):
            setattr(module, name, PackedLinear(child))
        else:
            pack_linears(child)


def _packable(weight: torch.Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
