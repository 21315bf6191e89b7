"""Paged attention on torch_npu's fused operator, or on our kernel where that is faster."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from ascend_attn_select.paged import paged_decode
from ascend_core import current_chip
from ascend_platform.attention import block_sizes, refuse_options
from ascend_platform.attention.fused import attend
from ascend_platform.attention.metadata import PagedBuilder, PagedMetadata
from ascend_platform.attention.plain import PlainAttention
from ascend_platform.graphs import borrowed

logger = init_logger(__name__)


class PagedBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes = [torch.float16, torch.bfloat16, torch.float32]  # noqa: RUF012

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["PagedAttention"]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[PagedBuilder]:
        return PagedBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return list(block_sizes())

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return get_current_vllm_config().cache_config.block_size

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    # Together these make a layer's cache two contiguous planes, of keys and of values.

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.head_size_v != spec.head_size:
            refuse_options(**{"keys and values of different sizes": True})
        row = spec.num_kv_heads * spec.head_size * spec.dtype.itemsize
        return replace(spec, num_head_slots=2, state_content_bytes=row)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LHBNC,)


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **extras: Any,
    ) -> None:
        refuse_options(**extras)
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self._can_scatter = current_chip().has("npu_scatter_pa_kv_cache")
        self._planes_of: Callable[[], Tensor | None] = lambda: None
        self._constants = {
            "num_query_heads": num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "softmax_scale": self.scale,
            "input_layout": "TND",
            "sparse_mode": 3,  # causal, aligned at the last key
        }
        self.window = sliding_window
        if sliding_window is not None:
            self._constants |= {
                "sparse_mode": 4,
                "pre_tokens": sliding_window - 1,
                "next_tokens": 0,
            }
        slopes = None if alibi_slopes is None else [float(slope) for slope in alibi_slopes]
        asked = {
            "ALiBi": slopes is not None,
            "soft capping": logits_soft_cap,
            "sinks": sinks is not None,
        }
        self.plain = None
        if names := [name for name, applies in (asked | self.obstacles()).items() if applies]:
            logger.warning_once(
                "This chip has no fused attention for %s. Such layers run in plain torch, outside "
                "graphs, which is several times slower.",
                " or ".join(names),
            )
            self.plain = PlainAttention(self.scale, sliding_window, logits_soft_cap, slopes, sinks)

    def obstacles(self) -> dict[str, Any]:
        """Each limit of the fused operator, and whether this layer is beyond it."""
        size, group = self.head_size, self.num_heads // self.num_kv_heads
        return {
            "float32": torch.get_default_dtype() == torch.float32,
            f"head size {size}": size % 16 or size > 256,
            f"{self.num_heads} heads in groups of {group}": self.num_heads > 256 or group > 64,
        }

    def new_cache(self, blocks: int, size: int, dtype: torch.dtype, device: torch.device) -> Any:
        """In the layout that vLLM gives this backend's caches."""
        shape = 2, blocks, size, self.num_kv_heads * self.head_size
        return torch.zeros(shape, dtype=dtype, device=device).transpose(0, 1)

    def kv_planes(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """Keys and values, each [blocks, block size, KV heads * head size]."""
        # Kept, as making views costs microseconds in each layer. They keep no cache alive.
        if self._planes_of() is not kv_cache:
            self._planes_of, self._planes = weakref.ref(kv_cache), borrowed(kv_cache.unbind(1))
        return self._planes

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = len(slot_mapping)
        if len(key) != tokens:
            key, value = key[:tokens], value[:tokens]
        if self._can_scatter:
            planes = kv_cache.unflatten(3, key.shape[1:]).unbind(1)
            torch_npu.npu_scatter_pa_kv_cache(
                key.contiguous(), value.contiguous(), *planes, slot_mapping, cache_mode="Norm"
            )
            return
        slots = slot_mapping.clamp(min=0)  # Padding goes to block 0, which no request owns.
        for plane, rows in zip(self.kv_planes(kv_cache), (key, value), strict=True):
            plane.flatten(0, 1).index_copy_(0, slots, rows.flatten(1))

    def forward(
        self,
        layer: Any,
        query: Tensor,  # [tokens, heads, head size], like `output`
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: PagedMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        step = attn_metadata
        if step is None:  # memory profiling, before there is a cache
            return output.zero_()
        if self.plain:
            keys, values = self.kv_planes(kv_cache)
            return self.plain.run(query, keys, values, step, output)
        return self.fused(query, kv_cache, step, output)

    def fused(self, query: Tensor, kv_cache: Tensor, step: PagedMetadata, output: Tensor) -> Tensor:
        keys, values = self.kv_planes(kv_cache)
        if step.splits:
            paged = keys, values, step.block_table, step.seq_lens
            return paged_decode(
                query, *paged, scale=self.scale, window=self.window, splits=step.splits, out=output
            )

        live, rows, block_size = output, query.shape[0], keys.shape[1]
        if step.query_ends[-1] < rows:
            step.cover(rows, block_size)
        if (tokens := step.query_ends[-1]) < rows:
            # Rows left as they were could hold NaN, which quantising would spread to real rows.
            output[tokens:].zero_()
            query, live = query[:tokens], output[:tokens]
        arguments = {
            "query": query.contiguous(),
            "key": keys,
            "value": values,
            "atten_mask": step.mask,
            "actual_seq_qlen": step.ends_argument,
            "block_table": step.block_table,
            "block_size": block_size,
            **self._constants,
        }
        attend(arguments, step.lengths, [live, step.unused_lse])
        return output
