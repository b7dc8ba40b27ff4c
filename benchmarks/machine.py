"""The machine that a benchmark runs on."""

import numpy as np
import torch

from timing import timed

_BANDWIDTH_BYTES = 1 << 30  # far more than any cache
_BANDWIDTH_TRIES = 5


def native_dtype(device):
    """Returns bfloat16 on a GPU and on a CPU with units for it, and otherwise float32."""
    if device != "cpu":
        return "bfloat16"
    features = torch.cpu.get_capabilities()
    if any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")):
        return "bfloat16"
    return "float32"


def memory_bandwidth():
    """Returns the bytes a second at which all threads read the host's memory, at best. NumPy asks for huge pages."""
    numbers = torch.from_numpy(np.ones(_BANDWIDTH_BYTES // 4, np.float32))
    return _BANDWIDTH_BYTES / min(timed(numbers.sum).seconds for _ in range(_BANDWIDTH_TRIES))


def describe_device(device):
    if device == "cpu":
        return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    return torch.cuda.get_device_name(device)
