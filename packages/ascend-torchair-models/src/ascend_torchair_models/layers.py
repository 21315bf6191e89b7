"""Convertible forms of a few layers. All others are traced as they are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch_npu
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ascend_platform.mla.layer import AscendMLA
from ascend_platform.moe.runner import AscendMoE
from ascend_torchair_models.config import Options
from ascend_torchair_models.mla import latent_attention
from ascend_torchair_models.step import Step
from ascend_torchair_models.streams import stream_switch


@contextmanager
def convertible(model: nn.Module, step: Step, options: Options) -> Iterator[None]:
    """Only this model's layers change, and only inside the block."""
    with ExitStack() as undo:
        for layer in model.modules():
            for name, method in _methods(layer, step, options).items():
                undo.enter_context(patch.object(layer, name, method))
        yield


def _methods(layer: Any, step: Step, options: Options) -> dict[str, Callable[..., Any]]:
    if isinstance(layer, Attention):
        return {"forward": partial(_attention, layer, step)}
    if isinstance(layer, RotaryEmbedding):
        return {"forward": partial(_rotary, layer, step)}
    if isinstance(layer, AscendMLA):
        return {"forward": partial(latent_attention, layer, step, options.enable_multistream_mla)}
    if isinstance(layer, AscendMoE):
        overlap = options.enable_multistream_moe or layer.stream is not None
        return {
            # vLLM calls this through an opaque operator, with the layer's name as well.
            "_forward_entry": lambda *arguments: layer._forward_impl(*arguments[:4]),
            "_start_shared": lambda x: partial(_shared_experts, layer, overlap, x),
        }
    return {}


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


def _shared_experts(layer: Any, overlap: bool, x: Tensor) -> Tensor | None:
    """They depend on `x` alone, so on a stream of their own they run beside the routed ones."""
    with stream_switch("shared_experts", enabled=overlap and layer.shared is not None):
        return layer.shared_output(x)
