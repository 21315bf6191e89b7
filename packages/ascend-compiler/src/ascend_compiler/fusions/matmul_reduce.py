"""A matmul, joined to the all-reduce or reduce-scatter after it."""

from functools import partial
from typing import Any

import torch
from torch._inductor.pattern_matcher import KeywordArg as K
from torch._inductor.pattern_matcher import PatternExpr
from torch._ops import OpOverload
from torch.fx import Node

from ascend_compiler.collectives import MATMUL_REDUCE
from ascend_compiler.fusing import Fusion, Replacements, Site
from ascend_compiler.matching import AnyOf, Call, Reshaped
from ascend_compiler.nodes import aten, same_shape, val

PRODUCT = Reshaped(
    AnyOf(
        Call("aten::linear", K("x"), K("weight"), K("bias")),
        Call("aten::matmul", K("x"), K("transposed")),
        Call("aten::mm", K("x"), K("transposed")),
    ),
    keeping_rows=True,
)


def fusions(
    operator: OpOverload, all_reduce: PatternExpr, reduce_scatter: PatternExpr
) -> tuple[Fusion, ...]:
    """For one library's collectives. Both patterns capture `group`, and the second `parts`."""
    return tuple(
        Fusion(name, "fuse_matmul_collective", pattern, partial(_rewrite, operator, needed))
        for name, pattern, needed in (
            ("matmul + all-reduce", all_reduce, "npu_mm_all_reduce_base"),
            ("matmul + reduce-scatter", reduce_scatter, "npu_mm_reduce_scatter_base"),
        )
    )


def _rewrite(
    operator: OpOverload,
    needed: str,
    site: Site,
    x: Node,
    group: Any,
    parts: int = 1,
    weight: Any = None,
    transposed: Any = None,
    bias: Node | None = None,
) -> Replacements | None:
    # Some ranks may have a bias and others none. It must not decide whether this fires.
    matrix, out = weight or transposed, val(site.anchor)
    fits = (
        site.takes(site.anchor, x, matrix)
        and site.chip.has(needed)
        and out.dtype in (torch.float16, torch.bfloat16)
        and val(matrix).dim() == 2 <= min(val(x).dim(), out.dim())
        and isinstance(group, str)
        and (parts == 1 or same_shape([val(x).shape[0]], [out.shape[0] * parts]))
    )
    if not fits:
        return None
    weight = weight or site.call(aten.t.default, transposed)
    return {
        site.anchor: site.reshape(site.call(operator, x, weight, bias, parts, group), out.shape)
    }


def _awaited(name: str, *args: Any) -> PatternExpr:
    return Call("_c10d_functional::wait_tensor", Call(f"_c10d_functional::{name}", *args))


FUSIONS = fusions(
    MATMUL_REDUCE,
    _awaited("all_reduce", PRODUCT, "sum", K("group")),
    _awaited("reduce_scatter_tensor", PRODUCT, "sum", K("parts"), K("group")),
)
