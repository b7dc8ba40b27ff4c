"""Recognises a lack of memory, and says how large a KV pool and a batch fit on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch
from transformers import PreTrainedModel

from steerline_server.engines.base import OutOfMemory
from steerline_server.engines.torch.allocator import return_freed_memory

_MOST_POOL_TOKENS = 1 << 18  # by default, since each is an object for the garbage collector to visit
_MOST_HOST_POOL_BYTES = 2 << 30
_MOST_HOST_PREFIX_BYTES = 1 << 30
_CPU_BATCH_TOKENS = 4096
_FEWEST_GPU_BATCH_TOKENS = 512
_MOST_GPU_BATCH_TOKENS = 16384
_ROWS_PER_BATCH_TOKEN = 4  # a sweep's batch holds up to so many rows for each token of the budget
# Only CUDA has an exception class for a lack of memory. These are the words of the CPU's allocator, oneDNN, MPS and
# the system.
_PHRASES = (
    "can't allocate memory",
    "could not create a primitive",
    "out of memory",
    "cannot allocate memory",
    "bad_alloc",
)


class KVBudgets(NamedTuple):
    pool_bytes: int  # for all keys and values
    prefix_bytes: int  # the part of them that finished calls may keep filled


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _PHRASES)


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raises OutOfMemory in place of any library's error for a lack of memory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            return_freed_memory()
            raise OutOfMemory from None
        raise


def kv_budgets(device: torch.device, token_bytes: int, max_tokens: int) -> KVBudgets:
    """Returns the default budgets: at most half of the free memory and, if that allows, room for the longest prompt."""
    most_bytes = _MOST_POOL_TOKENS * token_bytes
    longest_prompt_bytes = max_tokens * token_bytes
    if device.type == "cuda":
        pool = min(_free_on_gpu(device) // 2, max(most_bytes, longest_prompt_bytes))
        return KVBudgets(pool_bytes=pool, prefix_bytes=pool)
    # The host's memory is taken only as it is filled, and is not ours alone. So finished calls keep less of it.
    wanted = max(min(_MOST_HOST_POOL_BYTES, most_bytes), longest_prompt_bytes)
    pool = min(_host_room() // 2, wanted)
    return KVBudgets(pool_bytes=pool, prefix_bytes=min(pool // 2, _MOST_HOST_PREFIX_BYTES, most_bytes // 4))


def batch_budget(model: PreTrainedModel, device: torch.device) -> int:
    """Returns how many tokens a batch may have. A CPU gains little from more; a GPU gives half its free memory."""
    if device.type != "cuda":
        return _CPU_BATCH_TOKENS
    config = model.config.get_text_config().per_layer_config[-1]
    mlp_width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    # A block holds about eight arrays as wide as the stream, which are float32 and count double, and three as the MLP.
    row_bytes = (16 * config.hidden_size + 3 * mlp_width) * model.dtype.itemsize
    fitting = _free_on_gpu(device) // 2 // (_ROWS_PER_BATCH_TOKEN * row_bytes)
    return int(min(max(fitting, _FEWEST_GPU_BATCH_TOKENS), _MOST_GPU_BATCH_TOKENS))


def attribution_budget(device: torch.device, least_bytes: int) -> int:
    """Returns the bytes that one pass of estimated patches or of a circuit may take."""
    if device.type != "cuda":
        return least_bytes
    return max(least_bytes, _free_on_gpu(device) // 4)  # an urgent batch may take half, in its pauses


def _free_on_gpu(device: torch.device) -> int:
    torch.cuda.empty_cache()  # which still holds the memory of weights that have since been joined
    free, _total = torch.cuda.mem_get_info(device)
    return free


def _host_room() -> int:
    """Returns the bytes that the system has available or, if fewer, half of what a limit on this process leaves."""
    room = psutil.virtual_memory().available
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for resource, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            soft_limit, _hard_limit = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                room = min(room, max(soft_limit - taken, 0) // 2)
    return int(room)
