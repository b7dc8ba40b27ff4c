"""A product of float32 states with half-precision weights on a GPU, which has no fast units for float32."""

import torch

FIRST_WITH_BFLOAT16 = (8, 0)  # a CUDA compute capability


def has_tensor_cores(weight: torch.Tensor) -> bool:
    """Says whether `product_of_float32` can multiply by this weight."""
    if not weight.is_cuda or weight.dtype == torch.float32:
        return False
    return torch.cuda.get_device_capability(weight.device) >= FIRST_WITH_BFLOAT16


def product_of_float32(x: torch.Tensor, linear: torch.nn.Linear) -> torch.Tensor:
    """Takes [..., inputs], and returns [..., outputs] in float32.

    An input is its rounding plus a remainder. In bfloat16 the two together keep 16 of its bits, where one keeps 8.
    """
    weight = linear.weight
    rows = x.reshape(-1, linear.in_features).float()
    rounded = rows.to(weight.dtype)
    remainder = (rows - rounded).to(weight.dtype)
    out = torch.mm(rounded, weight.T, out_dtype=torch.float32)
    out += torch.mm(remainder, weight.T, out_dtype=torch.float32)
    if linear.bias is not None:
        out += linear.bias
    return out.view(*x.shape[:-1], linear.out_features)
