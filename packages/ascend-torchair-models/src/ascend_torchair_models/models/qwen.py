"""Qwen's attention and rotary embedding, from operators that TorchAir converts."""

from functools import partial
from typing import Any

import torch_npu
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ascend_torchair_models.config import Options
from ascend_torchair_models.models import Methods
from ascend_torchair_models.models.experts import expert_methods
from ascend_torchair_models.step import Step


def dense_methods(layer: Any, step: Step, options: Options) -> Methods:
    if isinstance(layer, Attention):
        return {"forward": partial(_attention, layer, step)}
    if isinstance(layer, RotaryEmbedding):
        return {"forward": partial(_rotary, layer, step)}
    return {}


def moe_methods(layer: Any, step: Step, options: Options) -> Methods:
    return dense_methods(layer, step, options) | expert_methods(layer, options)


def _attention(layer: Any, step: Step, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query, key, value = (x.reshape(len(x), -1, layer.head_size) for x in (query, key, value))
    step.store(layer.layer_name, key, value)
    return step.attend(
        query,
        *step.stored(layer.layer_name),
        num_query_heads=layer.num_heads,
        num_key_value_heads=layer.num_kv_heads,
        softmax_scale=layer.impl.scale,
        input_layout="TND",
    ).flatten(1)


def _rotary(layer: Any, step: Step, positions: Tensor, query: Tensor, key: Tensor) -> list[Tensor]:
    if layer.rotary_dim != layer.head_size or not layer.is_neox_style:
        raise ValueError(
            "torchair_graph_config cannot run this model, which rotates only part of each head, "
            "or in pairs. Remove it to use the platform's own graphs."
        )
    tokens, size = len(positions), layer.head_size
    cos, sin = step.angles(layer, positions).to(query.dtype).view(2, 1, tokens, 1, size)
    return [
        torch_npu.npu_rotary_mul(x.reshape(1, tokens, -1, size), cos, sin).view(x.shape)
        for x in (query, key)
    ]
