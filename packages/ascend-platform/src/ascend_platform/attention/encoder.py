"""Attention without a cache, for text and image encoders, on ascend-attn-select."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from ascend_attn_select import packed_attention
from ascend_platform.attention import refuse_options


class OffsetsBuilder(AttentionMetadataBuilder):
    """A step's metadata is where each request starts, and where the last ends."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> list[int]:
        common = common_attn_metadata
        return common.query_start_loc_cpu[: common.num_reqs + 1].tolist()


class TextAttention(AttentionImpl):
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
        attn_type: str = AttentionType.ENCODER_ONLY,
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        refuse_options(alibi_slopes=alibi_slopes, logits_soft_cap=logits_soft_cap or None, **extras)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.window = None if sliding_window is None else (sliding_window - 1,) * 2

    def forward(
        self,
        layer: Any,
        query: Tensor,  # [tokens, heads, head size], like `output`
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: list[int] | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        offsets = attn_metadata or [0, len(query)]  # None while memory is profiled
        tokens = offsets[-1]
        live = query[:tokens], key[:tokens], value[:tokens]
        output[:tokens] = packed_attention(*live, offsets, window=self.window, scale=self.scale)
        if tokens < len(output):
            output[tokens:].zero_()
        return output


class EncoderBackend(AttentionBackend):
    supported_dtypes = [torch.float16, torch.bfloat16, torch.float32]  # noqa: RUF012

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[TextAttention]:
        return TextAttention

    @staticmethod
    def get_builder_cls() -> type[OffsetsBuilder]:
        return OffsetsBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type == AttentionType.ENCODER_ONLY

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


# Every layer of an encoder gets the same offsets, and each download would wait for the device.
_downloaded = WeakTensorKeyDictionary()


class ImageAttention(MMEncoderAttention):
    def forward_oot(
        self,
        query: Tensor,  # [batch, tokens, heads, head size], or with the last two as one
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Tensor | None = None,
        sequence_lengths: Tensor | None = None,
    ) -> Tensor:
        batch = len(query)
        packed = [x.reshape(batch * x.shape[1], -1, self.head_size) for x in (query, key, value)]
        if cu_seqlens is None:
            offsets = [[row * x.shape[1] for row in range(batch + 1)] for x in (query, key)]
        else:
            if cu_seqlens not in _downloaded:
                _downloaded[cu_seqlens] = cu_seqlens.tolist()
            offsets = [_downloaded[cu_seqlens]] * 2
        return packed_attention(*packed, *offsets, scale=self.scale).reshape(query.shape)
