"""Paged attention on the 300I Duo: operators of the ATB library, over caches in FRACTAL_NZ."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.utils import allocate_kv_cache, layer_spec_for_tensor

from ascend_platform.attention import uses_atb
from ascend_platform.attention.backend import PagedAttention, PagedBackend
from ascend_platform.attention.metadata import PagedBuilder, PagedMetadata
from ascend_platform.quantisation.packing import to_nz

_HIDDEN = -10000.0  # the mask is added to the scores


class Tiles(NamedTuple):
    """A layer's cache. A format belongs to a whole allocation, so these cannot be views of one."""

    keys: Tensor  # [blocks, KV heads * head size / 16, block size, 16], like `values`
    values: Tensor

    @property
    def device(self) -> torch.device:
        return self.keys.device

    @property
    def shape(self) -> torch.Size:
        return self.keys.shape


def allocate_caches(
    config: KVCacheConfig, device: torch.device, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Takes the place of vLLM's `allocate_kv_cache`, which cuts all caches from one buffer."""
    if not uses_atb():
        return allocate_kv_cache(config, device, *args, **kwargs)
    layers = get_current_vllm_config().compilation_config.static_forward_context
    caches = {}
    for tensor in config.kv_cache_tensors:
        blocks, spec = config.num_blocks_of(tensor), layer_spec_for_tensor(config, tensor)[1]
        for name in tensor.layers:
            caches[name] = layers[name].impl.new_cache(blocks, spec.block_size, spec.dtype, device)
    return caches


class AtbBuilder(PagedBuilder):
    @staticmethod
    def _mask(hidden: Tensor) -> Tensor:
        return hidden.half() * _HIDDEN

    def _metadata(self, common: CommonAttentionMetadata, splits: int = 0) -> PagedMetadata:
        counts = common.query_start_loc_cpu.diff().int()
        return replace(super()._metadata(common), query_counts=counts)


class AtbAttention(PagedAttention):
    def obstacles(self) -> dict[str, Any]:
        block_size = get_current_vllm_config().cache_config.block_size
        return super().obstacles() | {
            "a sliding window": self.window,
            f"this head size in blocks of {block_size}": block_size * self.head_size > 16384,
        }

    def new_cache(self, blocks: int, size: int, dtype: torch.dtype, device: torch.device) -> Any:
        if self.plain:
            return super().new_cache(blocks, size, dtype, device)
        shape = blocks, self.num_kv_heads * self.head_size // 16, size, 16
        return Tiles(*(to_nz(torch.zeros(shape, dtype=dtype, device=device)) for _ in range(2)))

    def kv_planes(self, kv_cache: Any) -> Any:
        return super().kv_planes(kv_cache) if self.plain else None

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Any, slot_mapping: Tensor
    ) -> None:
        if self.plain:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        tokens = len(slot_mapping)
        torch_npu._npu_reshape_and_cache(
            key[:tokens], value[:tokens], *kv_cache, slot_mapping.int()
        )

    def fused(self, query: Tensor, kv_cache: Any, step: PagedMetadata, output: Tensor) -> Tensor:
        """The operators read the lengths on the device, so a graph needs no updates."""
        tokens, requests = step.query_ends[-1], len(step.query_ends)
        if tokens < len(query):
            output[tokens:].zero_()
        arguments = {
            "query": query[:tokens].contiguous(),
            "key_cache": kv_cache.keys,
            "value_cache": kv_cache.values,
            "block_table": step.block_table,
            # A graph gives padding requests queries too, and they must have as many keys.
            "context_lens": step.seq_lens[:requests].clamp(min=int(step.query_counts.min())),
            "num_heads": self.num_heads,
            "num_kv_heads": self.num_kv_heads,
            "scale_value": self.scale,
            "out": output[:tokens],
        }
        if tokens == requests:
            torch_npu._npu_paged_attention(**arguments)
        else:
            torch_npu._npu_paged_attention_splitfuse_v2(
                **arguments, mask=step.mask, seq_len=step.query_counts
            )
        return output


class AtbBackend(PagedBackend):
    @staticmethod
    def get_impl_cls() -> type[AtbAttention]:
        return AtbAttention

    @staticmethod
    def get_builder_cls() -> type[AtbBuilder]:
        return AtbBuilder
