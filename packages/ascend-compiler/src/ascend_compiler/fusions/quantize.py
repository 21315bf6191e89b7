"""int8 quantising, joined to the RMSNorm or SwiGLU before it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.pattern_matcher import Ignored, PatternExpr
from torch._inductor.pattern_matcher import KeywordArg as K
from torch.fx import Node
from torch.utils import _pytree as pytree

from ascend_compiler.fusing import Fusion, Replacements, Site
from ascend_compiler.kernels.norm_quant import fits_on_chip, norm_quant_kernel
from ascend_compiler.kernels.swiglu import swiglu_kernel
from ascend_compiler.matching import AnyOf, Call, Item, Named, Reshaped, either_way
from ascend_compiler.nodes import aten, fixed, known, npu, same_shape, val
from ascend_compiler.ops import NORM_QUANT, SWIGLU

_HALF_TYPES = (torch.float16, torch.bfloat16)
# What npu_add_rms_norm_quant takes: the input's type -> the scale's and the zero point's.
_STATIC_TYPES = {
    torch.float16: (torch.float32, torch.int32),
    torch.bfloat16: (torch.bfloat16, torch.bfloat16),
}

_NORM = Item(Call("npu::npu_rms_norm", K("x"), K("weight"), K("eps")), 0)
_ADD_NORM = Item(
    Named("norm", Call("npu::npu_add_rms_norm", K("x"), K("residual"), K("weight"), K("eps"))), 0
)
_JOINED_SWIGLU = Call("npu::npu_swiglu", K("whole"), K("dim"))
_SWIGLU = AnyOf(_JOINED_SWIGLU, Call(SWIGLU, K("gate"), K("up"), None, None, False))


def _biased(norm: PatternExpr) -> PatternExpr:
    return AnyOf(norm, either_way("aten::add", norm, K("bias")))


def _static(source: PatternExpr) -> PatternExpr:
    settings = (K("scale"), K("offset"), Ignored(), K("axis"), K("divide"))
    return Call("npu::npu_quantize", Reshaped(source, keeping_rows=True), *settings)


def _dynamic(source: PatternExpr) -> PatternExpr:
    return Call("npu::npu_dynamic_quant", Reshaped(source, keeping_rows=True), dst_type=Ignored())


@dataclass(frozen=True)
class _Norm:
    x: Node
    weight: Node
    eps: Any
    residual: Node | None = None
    bias: Any = None
    norm: Node | None = None  # the operator that also gives x + residual

    def fits(self, site: Site) -> bool:
        vectors = [self.weight] if self.bias is None else [self.weight, self.bias]
        row = val(self.x).shape[-1:]
        return (
            site.takes(self.x, *vectors)
            and val(self.x).dim() > 1
            and all(same_shape(val(vector).shape, row) for vector in vectors)
        )

    def launch(self, site: Site, scale: Any, offset: Any, divide: bool) -> list[Node] | None:
        width = fixed(val(self.x).shape[-1])
        rows = map(
            val, (self.x, self.residual, self.residual, self.weight, self.bias, scale, offset)
        )
        if not (width and fits_on_chip(width, *rows) and site.can_launch(norm_quant_kernel)):
            return None
        operands = (self.x, self.residual, self.weight, self.bias, self.eps)
        return site.results(NORM_QUANT, *operands, scale, offset, divide)

    def total(self, results: list[Node]) -> Replacements:
        return {} if self.norm is None else {self.norm: (None, None, results[-1])}


def _norm_static(
    site: Site, scale: Node, offset: Any, axis: int, divide: bool, **captured: Any
) -> Replacements | None:
    norm = _Norm(**captured)
    if not (norm.fits(site) and _is_by_column(site, scale, offset, axis)):
        return None
    row, types = val(norm.weight).shape, _STATIC_TYPES.get(val(norm.x).dtype, (None, None))
    if (
        norm.residual is not None
        and site.chip.has("npu_add_rms_norm_quant")
        and known(row[0] >= 32)
        and all(
            vector is None or (val(vector).dtype == dtype and same_shape(val(vector).shape, row))
            for vector, dtype in zip((scale, offset), types, strict=True)
        )
    ):
        operands = (norm.x, norm.residual, norm.weight, scale, offset, norm.bias)
        results: list[Node] | None = site.results(
            npu.npu_add_rms_norm_quant.default, *operands, epsilon=norm.eps, div_mode=divide
        )
    else:
        results = norm.launch(site, scale, offset, divide)
    if results is None:
        return None
    return {**_like_anchor(site, results[0]), **norm.total(results)}


def _norm_dynamic(site: Site, **captured: Any) -> Replacements | None:
    norm = _Norm(**captured)
    if not (norm.fits(site) and _is_int8(site)):
        return None
    if (
        norm.residual is not None
        and site.chip.has("npu_add_rms_norm_dynamic_quant")
        and val(norm.x).dtype in _HALF_TYPES
    ):
        quantized, _, total, scales, _ = site.results(
            npu.npu_add_rms_norm_dynamic_quant.default,
            *(norm.x, norm.residual, norm.weight),
            beta=norm.bias,
            epsilon=norm.eps,
            output_mask=[True, False],
        )
        results: list[Node] | None = [quantized, scales, total]
    else:
        results = norm.launch(site, None, None, False)
    if results is None:
        return None
    return {**_like_anchor(site, *results[:2]), **norm.total(results)}


def _swiglu_static(
    site: Site, scale: Node, offset: Any, axis: int, divide: bool, **source: Any
) -> Replacements | None:
    if not _is_by_column(site, scale, offset, axis):
        return None
    if "whole" in source:
        whole = source["whole"]
        width = fixed(val(whole).shape[-1])
        if width is None or not _joins_rows(site, **source):
            return None
        bounds = ((0, width // 2), (width // 2, width))
        gate, up = (site.call(aten.slice.Tensor, whole, -1, *half) for half in bounds)
    else:
        gate, up = source["gate"], source["up"]
    if not site.can_launch(swiglu_kernel):
        return None
    return _like_anchor(site, site.call(SWIGLU, gate, up, scale, offset, divide))


def _swiglu_dynamic(site: Site, whole: Node, dim: int) -> Replacements | None:
    # Not npu_swiglu_quant, which is limited to narrow rows and returns the scales' reciprocals.
    fits = _joins_rows(site, whole, dim) and val(whole).dtype in _HALF_TYPES
    if not (fits and _is_int8(site) and site.chip.has("npu_dequant_swiglu_quant")):
        return None
    *tokens, width = val(whole).shape
    rows = site.reshape(whole, (math.prod(tokens), width))
    operator = npu.npu_dequant_swiglu_quant.default
    return _like_anchor(site, *site.results(operator, rows, activate_left=True, quant_mode=1))


def _is_int8(site: Site) -> bool:
    return pytree.tree_leaves(val(site.anchor))[0].dtype == torch.int8


def _joins_rows(site: Site, whole: Node, dim: int) -> bool:
    rank = val(whole).dim()
    return site.takes(whole) and rank > 1 and dim in (-1, rank - 1)


def _is_by_column(site: Site, scale: Node, offset: Any, axis: int) -> bool:
    """Whether npu_quantize makes int8, with one scale and offset in all or for each column."""
    out, shape = val(site.anchor), val(scale).shape
    return (
        _is_int8(site)
        and axis in (-1, out.dim() - 1)
        and (same_shape(shape, [1]) or same_shape(shape, out.shape[-1:]))
        and (offset is None or same_shape(val(offset).shape, shape))
    )


def _like_anchor(site: Site, *results: Node) -> Replacements:
    """The quantised tensor and any scales, in the shapes that the matched operator gave them."""
    old = val(site.anchor)
    if isinstance(old, torch.Tensor):
        return {site.anchor: site.reshape(results[0], old.shape)}
    return {site.anchor: [site.reshape(new, x.shape) for new, x in zip(results, old, strict=True)]}


FUSIONS = (
    Fusion(
        "add_rms_norm + static quant", "fuse_norm_quant", _static(_biased(_ADD_NORM)), _norm_static
    ),
    Fusion("rms_norm + static quant", "fuse_norm_quant", _static(_biased(_NORM)), _norm_static),
    Fusion(
        "add_rms_norm + dynamic quant",
        "fuse_norm_quant",
        _dynamic(_biased(_ADD_NORM)),
        _norm_dynamic,
    ),
    Fusion("rms_norm + dynamic quant", "fuse_norm_quant", _dynamic(_biased(_NORM)), _norm_dynamic),
    Fusion("swiglu + static quant", "fuse_swiglu_quant", _static(_SWIGLU), _swiglu_static),
    Fusion(
        "swiglu + dynamic quant", "fuse_swiglu_quant", _dynamic(_JOINED_SWIGLU), _swiglu_dynamic
    ),
)
