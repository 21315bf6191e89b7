"""The attention operator indexes a layer's keys with int32, which limits the KV cache's blocks."""

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig

_MAX_PLANE_ELEMENTS = 2**31 - 1


def addressable_bytes(config: VllmConfig, layers: dict[str, KVCacheLayerConfig]) -> int:
    """Less than the sum over `layers` where they share memory, as those with a window do."""
    builder = get_kv_cache_config_builder(config)
    groups = builder.get_kv_cache_groups(config, layers)
    one_block = builder.get_kv_cache_config_from_groups(config, groups, num_blocks=1)
    return _most_blocks(one_block) * one_block.kv_cache_tensors[0].size


def refuse_unaddressable(cache: KVCacheConfig) -> None:
    """For a size that the user chose."""
    if cache.kv_cache_tensors and cache.num_blocks > (most := _most_blocks(cache)):
        size = cache.kv_cache_tensors[0].size // cache.num_blocks * most
        raise ValueError(
            f"The KV cache would have {cache.num_blocks} blocks, and the attention operator can "
            f"address {most}, which take {size} bytes. Lower --kv-cache-memory-bytes or "
            "--num-gpu-blocks-override, or leave them out."
        )


def _most_blocks(cache: KVCacheConfig) -> int:
    specs = [spec for group in cache.kv_cache_groups for spec in group.kv_cache_specs.values()]
    # Our specs count planes as heads: K and V, or MLA's one.
    widest = max(spec.page_size_bytes // (spec.num_heads * spec.dtype.itemsize) for spec in specs)
    return _MAX_PLANE_ELEMENTS // widest
