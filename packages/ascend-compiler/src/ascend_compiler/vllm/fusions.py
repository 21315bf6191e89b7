"""Fusions that take in vLLM's own operators: the KV write and the collectives."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import KeywordArg as K
from torch.fx import Node
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import LayerNameType

from ascend_compiler.collectives import fake_matmul_reduce, overlapped
from ascend_compiler.fusing import Replacements, Site, fusion
from ascend_compiler.fusions import matmul_reduce
from ascend_compiler.fusions.attention_inputs import ROTATED_KEY, with_kv_write
from ascend_compiler.fusions.rope_call import Rope, shaped_like
from ascend_compiler.kernels import rope as kernel
from ascend_compiler.matching import Call
from ascend_compiler.ops import define, fake_rope


def rope_and_layer_cache(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    positions: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q_eps: float,
    k_eps: float,
    head_size: int,
    rotary_size: int,
    interleaved: bool,
    v: Tensor,
    layer_name: LayerNameType,
) -> tuple[Tensor, Tensor]:
    """Rotary embedding and `unified_kv_cache_update`.

    It is one launch if the attention implementation's `kv_planes(kv_cache)` gives plain caches.
    """
    norms = (q_weight, k_weight, q_eps, k_eps)
    args = (q, k, cos, sin, positions, *norms, head_size, rotary_size, interleaved)
    _, layer, cache, slots = get_attention_context(getattr(layer_name, "value", layer_name))
    if slots is None:
        return kernel.rope(*args)
    planes = layer.impl.kv_planes(cache) if hasattr(layer.impl, "kv_planes") else None
    if planes is not None and planes[0].dtype == k.dtype:
        return kernel.rope_and_cache(*args, v, planes[0], planes[1], slots)
    q, k = kernel.rope(*args)
    layer.impl.do_kv_cache_update(layer, k, v.unflatten(1, (k.shape[1], -1)), cache, slots)
    return q, k


def vllm_matmul_reduce(
    x: Tensor, weight: Tensor, bias: Tensor | None, parts: int, group: str
) -> Tensor:
    if parts == 1:
        reduce = partial(torch.ops.vllm.all_reduce, group_name=group)
    else:
        reduce = partial(torch.ops.vllm.reduce_scatter, dim=0, world_size=parts, group_name=group)
    ranks = get_tp_group()
    if ranks.unique_name != group:
        return reduce(torch.nn.functional.linear(x, weight, bias))
    return overlapped(x, weight, bias, parts > 1, ranks.device_group, reduce)


_ROPE_AND_LAYER_CACHE = define(rope_and_layer_cache, fake_rope, opaque=True)
_MATMUL_REDUCE = define(vllm_matmul_reduce, fake_matmul_reduce, opaque=True)


@fusion(
    "rotary + KV write",
    "fuse_qknorm_rope",
    Call("vllm::unified_kv_cache_update", ROTATED_KEY, K("value"), K("layer_name")),
)
def kv_write(
    site: Site, node: Node, rope: Rope, value: Node, layer_name: Any
) -> Replacements | None:
    results = with_kv_write(site, rope, value, _ROPE_AND_LAYER_CACHE, layer_name)
    if results is None:
        return None
    # The write's result only orders it before attention, which any result of ours does too.
    return {node: shaped_like(site, results, node), site.anchor: results[1]}


FUSIONS = (
    kv_write,
    *matmul_reduce.fusions(
        _MATMUL_REDUCE,
        Call("vllm::all_reduce", matmul_reduce.PRODUCT, K("group")),
        Call("vllm::reduce_scatter", matmul_reduce.PRODUCT, 0, K("parts"), K("group")),
    ),
)
