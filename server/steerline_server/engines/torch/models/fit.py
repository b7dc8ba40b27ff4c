"""Refuses a model whose weights cannot fit on its device, and says what would help."""

import torch

from steerline_data.errors import SteerlineError
from steerline_server.host_memory import host_memory


def check_fit(model: str, parameters: int, dtype: torch.dtype, device: torch.device) -> None:
    """Refuses weights that can never fit, before they are read, and before the system would kill us for them."""
    if device.type not in ("cpu", "cuda"):
        return
    needed = parameters * dtype.itemsize
    if device.type == "cpu":
        total = host_memory()
    else:
        _free, total = torch.cuda.mem_get_info(device)
    if needed > total:
        raise SteerlineError(
            f"too little memory: {model} takes {needed / 1e9:.1f} GB in {str(dtype).removeprefix('torch.')}, "
            f"and {device} has {total / 1e9:.1f} GB; {remedy(dtype)}"
        )


def remedy(dtype: torch.dtype) -> str:
    """Says how to need less memory than in `dtype`."""
    others = "a smaller model, or several GPUs with --engine vllm"
    if dtype in (torch.bfloat16, torch.float16):
        return f"use {others}"
    return f"use --dtype bfloat16, which takes half as much as float32, {others}"
