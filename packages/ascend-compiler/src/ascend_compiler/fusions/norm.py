"""RMSNorm, and the residual add before it."""

from typing import Any

import torch
from torch._inductor.pattern_matcher import KeywordArg as K
from torch.fx import Node

from ascend_compiler.fusing import Replacements, Site, fusion
from ascend_compiler.matching import AnyOf, Call, Item, Named, either_way, maybe_cast
from ascend_compiler.nodes import aten, is_tensor, npu, same_shape, val

_SQUARE = AnyOf(
    Call("aten::pow", K("base"), 2),
    Call("aten::square", K("base")),
    Call("aten::mul", K("base"), K("base")),
)
_TOTAL = either_way("aten::add", Call(aten.mean.dim, _SQUARE, [K("dim")], True), K("eps"))
_INVERSE = AnyOf(Call("aten::rsqrt", _TOTAL), Call("aten::pow", _TOTAL, -0.5))
_NORMED = AnyOf(
    either_way("aten::mul", K("x"), _INVERSE), Call("aten::div", K("x"), Call("aten::sqrt", _TOTAL))
)
_SPELT_OUT = maybe_cast(
    either_way("aten::mul", maybe_cast(_NORMED, "inner_dtype"), K("weight")), "outer_dtype"
)


@fusion("rms_norm", "fuse_norm", _SPELT_OUT)
def spelt_out(
    site: Site, x: Any, base: Node, weight: Any, dim: int, eps: Any, **casts: torch.dtype
) -> Replacements | None:
    dtype = val(site.anchor).dtype
    if dim not in (-1, val(base).dim() - 1) or casts.get("inner_dtype", dtype) != dtype:
        return None
    if x is not base:  # models that write `x.float()` twice
        if not (getattr(x, "target", None) is base.target is aten.to.dtype and x.args == base.args):
            return None
        site.covered.update((x, base))
    x, weight = (_before_widening(site, operand, dtype) for operand in (x, weight))
    if not (_fits(site, x, weight, eps) and val(x).dtype == dtype):
        return None
    return {site.anchor: site.results(npu.npu_rms_norm.default, x, weight, eps)[0]}


@fusion(
    "rms_norm",
    "fuse_norm",
    AnyOf(
        Call("vllm_ir::rms_norm", K("x"), K("weight"), K("eps")),
        Call("aten::rms_norm", K("x"), [K("width")], K("weight"), K("eps")),
    ),
)
def one_call(site: Site, x: Node, weight: Any, eps: Any, **_: Any) -> Replacements | None:
    eps = torch.finfo(torch.float32).eps if eps is None else eps  # torch's default
    if not (_fits(site, x, weight, eps) and val(x).dtype == val(site.anchor).dtype):
        return None
    return {site.anchor: site.results(npu.npu_rms_norm.default, x, weight, eps)[0]}


@fusion(
    "add_rms_norm",
    "fuse_norm",
    Call("vllm_ir::fused_add_rms_norm", K("x"), K("residual"), K("weight"), K("eps")),
)
def one_call_with_add(
    site: Site, x: Node, residual: Node, weight: Any, eps: Any
) -> Replacements | None:
    fused = _add_norm(site, x, residual, weight, eps)
    return fused and {site.anchor: fused}


@fusion(
    "add_rms_norm",
    "fuse_norm",
    Item(
        Call(
            "npu::npu_rms_norm",
            Named("total", Call("aten::add", K("x"), K("residual"))),
            K("weight"),
            K("eps"),
        ),
        0,
    ),
)
def after_add(
    site: Site, total: Node, x: Node, residual: Any, weight: Node, eps: Any
) -> Replacements | None:
    fused = _add_norm(site, x, residual, weight, eps)
    return fused and {site.anchor: fused[0], total: fused[1]}


def _add_norm(
    site: Site, x: Node, residual: Any, weight: Any, eps: Any
) -> tuple[Node, Node] | None:
    if not (_fits(site, x, weight, eps) and site.takes(x, residual)):
        return None
    if not same_shape(val(x).shape, val(residual).shape):
        return None
    normed, _, total = site.results(npu.npu_add_rms_norm.default, x, residual, weight, eps)
    return normed, total


def _fits(site: Site, x: Node, weight: Any, eps: Any) -> bool:
    return (
        site.takes(x, weight)
        and val(x).dim() > 1
        and same_shape(val(weight).shape, val(x).shape[-1:])
        and not is_tensor(eps)
    )


def _before_widening(site: Site, x: Any, dtype: torch.dtype) -> Any:
    """The operator computes in float32 anyway, so it can take the narrow tensor."""
    cast = isinstance(x, Node) and x.target is aten.to.dtype and val(x).dtype == torch.float32
    if not (cast and val(x.args[0]).dtype == dtype):
        return x
    site.covered.add(x)
    return x.args[0]


FUSIONS = (spelt_out, one_call, one_call_with_add, after_add)
