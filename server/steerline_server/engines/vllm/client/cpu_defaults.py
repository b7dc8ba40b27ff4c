"""Where vLLM's defaults suit a CPU's user badly, and what the service has in their place."""

import os

import psutil
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs

_CACHED_TOKENS = 1 << 16
_MODE_FLAGS = {"enforce_eager", "compilation_config", "optimization_level"}


def choose_mode(args: AsyncEngineArgs, chosen: set[str]) -> None:
    """Makes eager mode the default. On a CPU, compiling doubles the time of every start, for a few percent of rate."""
    if not chosen & _MODE_FLAGS:
        args.enforce_eager = True
    if args.enforce_eager:
        # For vLLM's processes. Its sampler would still compile some kernels, and hold up the first generation.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")


def limit_kv_cache(config: VllmConfig, chosen: set[str], weight_bytes: int) -> None:
    """vLLM would fill nine tenths of the machine's memory with zeros, and refuse to start unless that much is free.

    It keeps that choice where our size would be over half of what the weights leave.
    """
    if config.cache_config.kv_cache_memory_bytes is not None or "gpu_memory_utilization" in chosen:
        return
    model = config.model_config
    values_in_a_layer = 2 * model.get_total_num_kv_heads() * model.get_head_size()  # a token's key and value
    token_bytes = model.get_total_num_hidden_layers() * values_in_a_layer * model.dtype.itemsize
    cache_bytes = max(_CACHED_TOKENS, 2 * model.max_model_len) * token_bytes
    if 0 < cache_bytes <= (psutil.virtual_memory().available - weight_bytes) // 2:
        config.cache_config.kv_cache_memory_bytes = cache_bytes // config.parallel_config.world_size
