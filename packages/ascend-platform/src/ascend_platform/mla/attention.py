"""Attention over the latent cache: absorbed for decode, expanded for long chunks of a prompt."""

from typing import Any

import torch
import torch_npu
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.utils import refill_derived
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from ascend_core import current_chip
from ascend_platform.attention.fused import attend
from ascend_platform.mla import LATENT, ROPE
from ascend_platform.mla.metadata import (
    KEYS_AT_ONCE,
    Absorbed,
    Expanded,
    LatentBackend,
    LatentMetadata,
)

_FUSED_ATTENTION = torch.ops.npu.npu_fused_infer_attention_score_v2
_HEAD = 128  # the only size of expanded keys and values that the operator takes
_MOST_HEADS = 128
_EXPANDED_ROWS = 1 << 19  # keys times heads that exist at once: 320 MB


class LatentAttention(nn.Module, AttentionLayerBase):
    supports_dcp = False
    key_up: Tensor  # [heads, key size, 512]
    value_up: Tensor  # [heads, 512, value size]
    value_bias: Tensor | None = None

    def __init__(self, name: str, heads: int, scale: float, key_size: int, value_size: int) -> None:
        super().__init__()
        self.layer_name, self.num_heads, self.scale = name, heads, float(scale)
        self.key_size, self.value_size = key_size, value_size
        self.can_expand = key_size == value_size == _HEAD
        aligned = key_size % 16 == value_size % 16 == 0 and heads * key_size < 65536
        self._can_transpose = aligned and current_chip().has("npu_transpose_batchmatmul")
        self.kv_cache = torch.tensor([])

    @property
    def impl(self) -> "LatentAttention":
        return self

    def get_attn_backend(self) -> type[LatentBackend]:
        return LatentBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> Any:
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=LATENT + ROPE,
            dtype=vllm_config.model_config.dtype,
        )
        return FullAttentionManager.layer_config(spec)

    def planes(self) -> tuple[Tensor, Tensor]:
        """Latents and rotary keys, [blocks, block size, 512 or 64]: operators want them apart."""
        blocks, _, size, _ = self.kv_cache.shape
        latents, ropes = self.kv_cache.view(-1).split([blocks * size * n for n in (LATENT, ROPE)])
        return latents.view(blocks, size, LATENT), ropes.view(blocks, size, ROPE)

    def take_weight(self, weight: Tensor, bias: Tensor | None) -> None:
        """From the [heads * (key size + value size), rank] matrix that expands latents."""
        by_head = pad(weight, (0, LATENT - weight.shape[1])).unflatten(0, (self.num_heads, -1))
        key_up, value_up = by_head.split([self.key_size, self.value_size], 1)
        refill_derived(self, "key_up", key_up.contiguous())
        refill_derived(self, "value_up", value_up.mT.contiguous())
        if bias is not None:  # The keys' part moves all of a query's scores alike, so it is lost.
            value_bias = bias.data.view(self.num_heads, -1)[:, self.key_size :]
            refill_derived(self, "value_bias", value_bias.clone())

    def absorb(self, query: Tensor) -> Tensor:
        """[tokens, heads, key size] -> [tokens, heads, 512]"""
        if self._can_transpose:
            swap = [1, 0, 2]
            return torch_npu.npu_transpose_batchmatmul(
                query, self.key_up, perm_x1=swap, perm_y=swap
            )
        return torch.bmm(query.transpose(0, 1), self.key_up).transpose(0, 1).contiguous()

    def to_values(self, latents: Tensor) -> Tensor:
        """[heads, tokens, 512] -> [tokens, heads, value size]"""
        if self._can_transpose:
            values = torch_npu.npu_transpose_batchmatmul(latents, self.value_up, perm_y=[1, 0, 2])
        else:
            values = torch.bmm(latents, self.value_up).transpose(0, 1).contiguous()
        return self._biased(values)

    def _biased(self, values: Tensor) -> Tensor:
        return values if self.value_bias is None else values + self.value_bias

    def absorbed(self, query: Tensor, rope: Tensor, step: LatentMetadata, run: Absorbed) -> Tensor:
        """`query` is already in the latent space."""
        parts = zip(query.split(_MOST_HEADS, 1), rope.split(_MOST_HEADS, 1), strict=True)
        return self.to_values(joined([self._read_cache(*part, step, run) for part in parts], 0))

    def _read_cache(
        self, query: Tensor, rope: Tensor, step: LatentMetadata, run: Absorbed
    ) -> Tensor:
        tokens, heads, _ = query.shape
        padded = 1 << (heads - 1).bit_length()  # The operator takes only powers of two.
        if padded != heads:
            query, rope = (pad(part, (0, 0, 0, padded - heads)) for part in (query, rope))
        latents, ropes = self.planes()
        arguments = {
            "query": query.contiguous(),
            "key": latents,
            "value": latents,
            "query_rope": rope.contiguous(),
            "key_rope": ropes,
            "atten_mask": step.mask,
            "sparse_mode": 3,
            "actual_seq_qlen": run.query_ends,
            "block_table": run.block_table,
            "block_size": latents.shape[1],
            "num_query_heads": padded,
            "num_key_value_heads": 1,
            "softmax_scale": self.scale,
            "input_layout": "TND_NTD",
        }
        output = query.new_empty(padded, tokens, LATENT)
        attend(arguments, run.lengths, [output, step.unused_lse])
        return output[:heads]

    def expanded(self, query: Tensor, rope: Tensor, step: LatentMetadata, run: Expanded) -> Tensor:
        """A few heads at a time. That bounds memory, and leaves no partial softmaxes to merge."""
        latents, ropes = (plane.flatten(0, 1).index_select(0, run.slots) for plane in self.planes())
        at_once, outputs = max(1, min(_EXPANDED_ROWS // len(latents), _MOST_HEADS)), []
        for first in range(0, self.num_heads, at_once):
            heads = slice(first, first + at_once)
            count = len(self.key_up[heads])
            key, value = (
                linear(latents, weight.flatten(0, 1)).unflatten(1, (count, _HEAD))
                for weight in (self.key_up[heads], self.value_up[heads].mT)
            )
            output, _ = _FUSED_ATTENTION(
                query[:, heads].contiguous(),
                key,
                value,
                query_rope=rope[:, heads].contiguous(),
                key_rope=ropes[:, None].expand(-1, count, -1).contiguous(),
                atten_mask=step.mask,
                sparse_mode=3,
                actual_seq_qlen=run.query_ends,
                actual_seq_kvlen=run.key_ends,
                num_query_heads=count,
                num_key_value_heads=count,
                softmax_scale=self.scale,
                input_layout="TND",
            )
            outputs.append(output)
            del key, value
        return self._biased(joined(outputs, 1))

    def scratch(self, tokens: int, context: int) -> Tensor:
        """As much memory as the worst step takes, for vLLM to see while it profiles."""
        keys = max(context, KEYS_AT_ONCE)
        rows = max(keys, min(keys * self.num_heads, _EXPANDED_ROWS))
        expanded = keys * (LATENT + ROPE) + rows * (2 * _HEAD + ROPE)
        absorbed = 2 * tokens * self.num_heads * LATENT
        return self.key_up.new_empty(max(absorbed, expanded * self.can_expand))


def joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
