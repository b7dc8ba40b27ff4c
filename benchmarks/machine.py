"""The machine that a benchmark runs on."""

import torch


def native_dtype(device):
    """Returns bfloat16 on a GPU and on a CPU with units for it, and otherwise float32."""
    if device != "cpu":
        return "bfloat16"
    features = torch.cpu.get_capabilities()
    if any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")):
        return "bfloat16"
    return "float32"


def describe_device(device):
    if device == "cpu":
        return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    return torch.cuda.get_device_name(device)
