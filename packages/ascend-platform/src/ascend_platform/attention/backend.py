"""Paged attention on torch_npu's fused operator, or on our kernel where that is faster."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from ascend_attn_select.paged import paged_decode
from ascend_core import current_chip
from ascend_platform.attention import BLOCK_SIZES
from ascend_platform.attention.metadata import PagedBuilder, PagedMetadata
from ascend_platform.graphs import capturing

_FUSED_ATTENTION = torch.ops.npu.npu_fused_infer_attention_score_v2.out


class PagedBackend(AttentionBackend):
    forward_includes_kv_cache_update = False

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
        return list(BLOCK_SIZES)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 16 == 0 and head_size <= 256

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    # Together these make a layer's cache two contiguous planes, of keys and of values.

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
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
        **extras: Any,
    ) -> None:
        asked = {"alibi_slopes": alibi_slopes, "logits_soft_cap": logits_soft_cap or None, **extras}
        if names := [name for name, value in asked.items() if value is not None]:
            raise ValueError(f"Ascend attention cannot run this model: it uses {', '.join(names)}.")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self._can_scatter = current_chip().has("npu_scatter_pa_kv_cache")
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

    def kv_planes(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """Keys and values, each [blocks, block size, KV heads * head size]."""
        return kv_cache.unbind(1)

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
        keys, values = self.kv_planes(kv_cache)
        if step.splits:
            paged = keys, values, step.block_table, step.seq_lens
            options = {"scale": self.scale, "window": self.window, "splits": step.splits}
            return paged_decode(query, *paged, **options, out=output)

        live = output
        if step.query_ends[-1] < len(query):
            step.cover(len(query), keys.shape[1])
        if (tokens := step.query_ends[-1]) < len(query):
            # Rows left as they were could hold NaN, which quantising would spread to real rows.
            output[tokens:].zero_()
            query, live = query[:tokens], output[:tokens]
        arguments = {
            "query": query.contiguous(),
            "key": keys,
            "value": values,
            "atten_mask": step.mask,
            "actual_seq_qlen": step.query_ends,
            "actual_seq_kvlen": step.lengths.values,
            "block_table": step.block_table,
            "block_size": keys.shape[1],
            **self._constants,
        }
        outputs: dict[str, Any] = {"out": [live, step.unused_lse]}
        if (graph := capturing()) is None:
            _FUSED_ATTENTION(**arguments, **outputs)
        else:
            largest = torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace
            kind = query.shape, keys.shape, self.window
            outputs["workspace"] = graph.workspace(kind, partial(largest, **arguments))
            graph.add_task(_FUSED_ATTENTION, arguments | outputs, "actual_seq_kvlen", step.lengths)
        return output
