"""Has vLLM clear each block of the KV cache before it is used again, as it does by itself for some models.

A steer can overflow, and leave NaN in its request's blocks. Attention gives the unused part of a block a weight of
zero, and zero times NaN is NaN: without this, one such request would spoil all those that later get its blocks.
"""

from vllm.v1.kv_cache_interface import KVCacheConfig


class _ClearingConfig(KVCacheConfig):  # type: ignore[misc]
    needs_kv_cache_zeroing = False  # a read-only property in some versions, and a field in others


def clear_new_blocks(kv_cache_config: KVCacheConfig) -> None:
    kv_cache_config.__class__ = _ClearingConfig
    kv_cache_config.needs_kv_cache_zeroing = True
