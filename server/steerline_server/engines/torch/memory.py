"""What fits on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from steerline_server.engines.base import OutOfMemory
from steerline_server.engines.torch.allocator import return_freed_memory

_MOST_TOKENS = 1 << 18  # in the KV pool by default; each is an object for the garbage collector to visit
# Only CUDA has an exception class for it. These are the words of the CPU's allocator, oneDNN, MPS and the system.
_PHRASES = (
    "can't allocate memory",
    "could not create a primitive",
    "out of memory",
    "cannot allocate memory",
    "bad_alloc",
)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _PHRASES)


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            return_freed_memory()
            raise OutOfMemory from None
        raise


def kv_budgets(device: torch.device, token_bytes: int, max_tokens: int) -> tuple[int, int]:
    """The default bytes for keys and values, and the part of them that finished calls may keep filled."""
    if device.type == "cuda":
        pool = min(torch.cuda.mem_get_info(device)[0] // 2, max(_MOST_TOKENS, max_tokens) * token_bytes)
        return pool, pool
    # The host's memory is taken only as it is filled, and is not ours alone.
    pool = min(_host_room() // 2, max(min(2 << 30, _MOST_TOKENS * token_bytes), max_tokens * token_bytes))
    return pool, min(pool // 2, 1 << 30, _MOST_TOKENS // 4 * token_bytes)


def _host_room() -> int:
    process, room = psutil.Process(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        used = process.memory_info()
        caps = (process.rlimit(psutil.RLIMIT_DATA)[0], used.data), (process.rlimit(psutil.RLIMIT_AS)[0], used.vms)
        room += [max(cap - taken, 0) // 2 for cap, taken in caps if cap != psutil.RLIM_INFINITY]
    return int(min(room))


def batch_budget(model: Any, device: torch.device) -> int:
    """Tokens in a batch. A CPU gains little from more; a GPU gets half of its free memory."""
    if device.type != "cuda":
        return 4096
    config = model.config.get_text_config().per_layer_config[-1]
    # The stream and its norms are float32, and count double.
    widths = 16 * config.hidden_size + 3 * (getattr(config, "intermediate_size", None) or 4 * config.hidden_size)
    # A sweep's batch holds up to four rows for each token of the budget.
    fitting = torch.cuda.mem_get_info(device)[0] // (2 * 4 * widths * model.dtype.itemsize)
    return int(min(max(fitting, 512), 16384))
