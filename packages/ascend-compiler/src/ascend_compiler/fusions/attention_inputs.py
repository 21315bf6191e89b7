"""Joins the Q/K norms before a rotary embedding, and the KV write after it, to its kernel."""

import math
from dataclasses import replace
from typing import Any

from torch._inductor.pattern_matcher import KeywordArg as K
from torch._inductor.pattern_matcher import Match
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node

from ascend_compiler.fusing import Replacements, Site, fusion
from ascend_compiler.fusions.rope_call import AnyRope, Rope, as_rows, shaped_like
from ascend_compiler.matching import Call, Item, Reshaped
from ascend_compiler.nodes import aten, fixed, same_shape, val
from ascend_compiler.ops import ROPE_AND_CACHE

ROTATED_KEY = Reshaped(Item(AnyRope(), 1))
_NORM = Item(Call("npu::npu_rms_norm", K("x"), K("weight"), K("eps")), 0)


@fusion("qk_norm + rotary", "fuse_qknorm_rope", AnyRope())
def qk_norm(site: Site, node: Node, rope: Rope) -> Replacements | None:
    q, k = (_without_norm(site, x, rope.head_size) for x in (rope.q, rope.k))
    if rope.q_weight is not None or q is None or k is None:
        return None
    rope = replace(rope, q=q["x"], q_weight=q["weight"], q_eps=q["eps"])
    rope = replace(rope, k=k["x"], k_weight=k["weight"], k_eps=k["eps"])
    return {node: shaped_like(site, rope.emit(site), node)} if rope.fits(site) else None


def _without_norm(site: Site, node: Any, head_size: int) -> dict[str, Any] | None:
    """The arguments of the per-head norm behind `node`, with x viewed as its result was."""
    site.covered.add(node)
    if isinstance(match := _NORM.match(node), Match):
        site.covered.update(match.nodes)
        per_head = same_shape(val(match.kwargs["weight"]).shape, [head_size])
        return match.kwargs if per_head else None
    keeps_heads = node.target in (aten.reshape.default, aten.contiguous.default) or (
        node.target is aten.transpose.int
        and same_shape(val(node).shape[-1:], [head_size])
        and not {-1, val(node).dim() - 1} & set(node.args[1:])
    )
    found = _without_norm(site, node.args[0], head_size) if keeps_heads else None
    return found and found | {"x": site.call(node.target, found["x"], *node.args[1:])}


def with_kv_write(
    site: Site, rope: Rope, value: Node, operator: OpOverload, *destination: Any
) -> list[Node] | None:
    """The new q and k, from `operator`, which takes the place of the KV write at the anchor."""
    key, tokens = val(site.anchor.args[0]), val(rope.k).shape[0]
    width = fixed(math.prod(val(value).shape[1:]))
    by_token = same_shape([key.shape[0], val(value).shape[0]], [tokens, tokens])
    if not (width and by_token and site.takes(rope.k, value) and rope.fits(site)):
        return None
    return rope.emit(site, operator, as_rows(site, value, tokens, width), *destination)


@fusion(
    "rotary + KV write",
    "fuse_qknorm_rope",
    Call(
        "npu::npu_scatter_pa_kv_cache",
        *(ROTATED_KEY, K("value"), K("key_cache"), K("value_cache"), K("slots")),
        cache_mode="Norm",
    ),
)
def kv_write(
    site: Site, node: Node, rope: Rope, value: Node, key_cache: Node, value_cache: Node, slots: Node
) -> Replacements | None:
    for cache, rows in ((key_cache, rope.k), (value_cache, value)):
        row = math.prod(val(rows).shape[1:])
        plain = site.takes(cache, rows) and is_contiguous_or_false(val(cache))
        if not (plain and same_shape([math.prod(val(cache).shape[2:])], [row])):
            return None
    results = with_kv_write(site, rope, value, ROPE_AND_CACHE, key_cache, value_cache, slots)
    return None if results is None else {node: shaped_like(site, results, node)}


FUSIONS = (qk_norm, kv_write)
