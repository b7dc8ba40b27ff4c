"""What fits on the device."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import transformers

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import OutOfMemory
from steerline_server.engines.checkpoint import Checkpoint, loading
from steerline_server.engines.torch.allocator import return_freed_memory

REMEDY = "free some, or use a narrower --dtype, a smaller model, or several GPUs with --engine vllm"
# Only CUDA has an exception class for it. These are the words of the CPU's allocator, oneDNN, MPS and the system.
_PHRASES = (
    "can't allocate memory",
    "could not create a primitive",
    "out of memory",
    "cannot allocate memory",
    "bad_alloc",
)


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(p in str(error).lower() for p in _PHRASES):
            return_freed_memory()
            raise OutOfMemory from None
        raise


def check_fit(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
    """Refuses weights that can never fit, before they are downloaded, and before the system would kill us for them."""
    if device.type not in ("cpu", "cuda") or hasattr(checkpoint.config, "quantization_config"):
        return
    with loading(checkpoint.name), torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(checkpoint.config), trust_remote_code=checkpoint.trust_remote_code
        )
    needed = outline.num_parameters() * dtype.itemsize
    total = psutil.virtual_memory().total if device.type == "cpu" else torch.cuda.mem_get_info(device)[1]
    if needed > total:
        raise SteerlineError(
            f"too little memory: {checkpoint.name} takes {needed / 1e9:.1f} GB in {str(dtype).removeprefix('torch.')}, "
            f"and {device} has {total / 1e9:.1f} GB; {REMEDY.removeprefix('free some, or ')}"
        )


def batch_budget(model: Any, device: torch.device) -> int:
    """Tokens in a batch. A CPU gains little from more; a GPU gets half of its free memory."""
    if device.type != "cuda":
        return 4096
    config = model.config.get_text_config()
    widths = 12 * config.hidden_size + 3 * (getattr(config, "intermediate_size", None) or 4 * config.hidden_size)
    # A sweep's batch holds up to four rows for each token of the budget.
    fitting = torch.cuda.mem_get_info(device)[0] // (2 * 4 * widths * model.dtype.itemsize)
    return int(min(max(fitting, 512), 16384))
